"""Short training runs of the mouth generator and the personal generator, on synthetic video."""

import re

import av
import numpy as np
import pytest
from PIL import Image

from lipgate.cli import main
from lipgate_edge.avatar import load_avatar
from lipgate_errors import InputError
from lipgate_models.mouth.training.train import train_mouth
from lipgate_models.portrait.personal_generator import PersonalAvatar
from lipgate_models.portrait.renderer import PortraitRenderer
from lipgate_models.portrait.training.train import train_avatar
from lipgate_models.rig import make_pose
from lipgate_models.tracker import FaceTracker
from tests.support.faces import make_head_image

SIZE = (224, 224)


def write_video(path, frames):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("mpeg4", rate=25, width=SIZE[0], height=SIZE[1], bit_rate=2_000_000)
        for rgb in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(rgb, format="rgb24")))
        container.mux(stream.encode())
    return path


@pytest.fixture(scope="module")
def video_paths(tmp_path_factory):
    """Two videos in which the face reddens as the mouth opens, which a warp cannot reproduce."""
    directory = tmp_path_factory.mktemp("videos")
    make_head_image().save(directory / "me.png")
    avatar = load_avatar(directory / "me.png", SIZE)

    def generate_frames(phase):
        for gap in np.maximum(0.8 * np.sin(np.arange(24) / 2 + phase), 0):
            yield (avatar.render(make_pose(gap=gap, jaw=gap)) * [1, 1 - 0.2 * gap, 1 - 0.2 * gap]).astype(np.uint8)

    return [write_video(directory / f"{phase}.mp4", generate_frames(phase)) for phase in range(2)]


def test_mouth_generator_is_pruned_quantised_and_usable(tmp_path, video_paths):
    generator_path = tmp_path / "mouth.tflite"
    metrics = train_mouth(video_paths, generator_path, step_count=20, work_directory=tmp_path)
    assert metrics["slim_weights"] < 0.8 * metrics["dense_weights"]
    assert metrics["int8_error"] == pytest.approx(metrics["slim_error"], rel=0.1)
    rgb = np.asarray(make_head_image())
    (face,) = FaceTracker().find(rgb)
    renderer = PortraitRenderer(rgb, face, generator_path)
    points = renderer.rig.compute_points(make_pose(gap=1, jaw=1))
    assert not np.array_equal(renderer.render_frame(points), PortraitRenderer(rgb, face).render_frame(points))


def test_personal_generator_learns_colour_change_and_loads_as_avatar(tmp_path, video_paths, capsys):
    avatar_path = tmp_path / "me.avatar"
    assert main(["train", "avatar", *map(str, video_paths), "-o", str(avatar_path), "--steps", "120"]) == 0
    match = re.search(r"face error: (\S+) before, (\S+) after", capsys.readouterr().out)
    error_before, error_after = map(float, match.groups())
    assert error_after < 0.8 * error_before

    Image.fromarray(PersonalAvatar.load(avatar_path).rgb).save(tmp_path / "photo.png")
    motion = make_pose(gap=0.8, jaw=0.8)
    retouched = load_avatar(avatar_path, (400, 300)).render(motion)
    baseline = load_avatar(tmp_path / "photo.png", (400, 300)).render(motion)
    assert retouched[120:180, 170:230, 1].mean() < baseline[120:180, 170:230, 1].mean() - 3
    assert np.abs(retouched[:, :60].astype(int) - baseline[:, :60]).mean() < 3


def test_unusable_videos_and_output_path_are_rejected(tmp_path, video_paths):
    blank_path = write_video(tmp_path / "blank.mp4", [np.full((*SIZE, 3), 128, np.uint8)] * 3)
    with pytest.raises(InputError, match=r"blank\.mp4 shows no face"):
        train_avatar([blank_path], tmp_path / "me.avatar")
    with pytest.raises(InputError, match="too little training data"):
        train_avatar(video_paths[:1], tmp_path / "me.avatar")
    assert not (tmp_path / "me.avatar").exists()
    with pytest.raises(InputError, match="would overwrite"):
        train_avatar(video_paths, blank_path)
