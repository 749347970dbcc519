"""Synthetic videos of a speaking face: a photo that the rig animates.

A script is a string with one character of `_MOUTH_POSES` for each eighth of a second.
"""

import atexit
import contextlib
import io
import shutil
import tempfile
from fractions import Fraction
from functools import cache
from pathlib import Path

import av
import numpy as np

from lipgate.cli import main
from lipgate_edge.avatar import load_avatar
from lipgate_models.rig import make_pose
from tests.support.faces import make_head_image

WORD_SCRIPTS = {"up": "aa-", "三": "ee-oo", "open the door": "oo-aa-ee"}
_FRAME_SIDE_PX = 224
_POSES_PER_SECOND = 8
_FRAMES_PER_TRANSITION = 3
_AUDIO_SAMPLE_RATE = 16000
_MOUTH_POSES = {
    "-": make_pose(),
    "a": make_pose(gap=0.9, jaw=0.9),
    "o": make_pose(gap=0.4, jaw=0.5, width=-1),
    "e": make_pose(gap=0.25, jaw=0.2, width=1),
}


def render_frames(script, times, speed=1.0):
    """Yield the RGB frame at each of `times`. After the script ends, the mouth is at rest."""
    for time in times:
        index, step = divmod(round(time * _POSES_PER_SECOND * speed * _FRAMES_PER_TRANSITION), _FRAMES_PER_TRANSITION)
        start_pose, end_pose = (script[index : index + 2] + "--")[:2]
        yield _render_transition(start_pose, end_pose, 0 if start_pose == end_pose else step)


def write_face_video(
    path, script, *, fps=25, speed=1.0, variable_rate=False, rotated=False, blank_frames=(), audio=None
):
    """Write an MP4 and return `path`.

    `rotated` stores the frames sideways with a display rotation, as a phone does. The frames at the indices
    `blank_frames` are black. `audio` is mono, at 16 kHz.
    """
    times = np.arange(0, len(script) / _POSES_PER_SECOND / speed, 1 / fps)
    if variable_rate:
        times = times[np.arange(len(times)) % 7 % 3 != 1]
    buffer = io.BytesIO()
    with av.open(buffer, "w", format="mp4") as container:
        options = {"preset": "ultrafast", "crf": "14"}
        video_stream = container.add_stream("h264", fps, options, width=_FRAME_SIDE_PX, height=_FRAME_SIDE_PX)
        if rotated:
            video_stream.set_display_rotation(-90)
        if audio is not None:
            audio_stream = container.add_stream("aac", _AUDIO_SAMPLE_RATE, layout="mono")
            audio_frame = av.AudioFrame.from_ndarray(audio[None], "fltp", "mono")
            audio_frame.sample_rate = _AUDIO_SAMPLE_RATE
            audio_frame.pts = 0
            container.mux([*audio_stream.encode(audio_frame), *audio_stream.encode(None)])
        for index, (time, rgb) in enumerate(zip(times, render_frames(script, times, speed), strict=True)):
            if index in blank_frames:
                rgb = np.zeros_like(rgb)
            video_frame = av.VideoFrame.from_ndarray(np.rot90(rgb).copy() if rotated else rgb, format="rgb24")
            video_frame.pts = round(time * fps)
            video_frame.time_base = Fraction(1, fps)
            container.mux(video_stream.encode(video_frame))
        container.mux(video_stream.encode())
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(buffer.getvalue())
    return path


def write_word_video(path, text, **options):
    return write_face_video(path, f"--{WORD_SCRIPTS[text]}--", **options)


@cache
def get_word_model_path():
    """Enrol `WORD_SCRIPTS` once per process, from a directory that also contains file managers' metadata."""
    directory = Path(tempfile.mkdtemp(prefix="lipgate-words-"))
    atexit.register(shutil.rmtree, directory)
    for text in WORD_SCRIPTS:
        for speed in (0.85, 1.0, 1.2):
            write_word_video(directory / text / f"{speed}.MP4", text, speed=speed)
        for filename in (".DS_Store", "Thumbs.db", "thumb.JPG"):
            (directory / text / filename).write_bytes(b"\0")
        (directory / text / "Icon\r").touch()
    model_path = directory / "words.npz"
    with contextlib.redirect_stdout(io.StringIO()):
        assert main(["train", "lipread", str(directory), "-o", str(model_path)]) == 0
    return model_path


@cache
def _load_photo_avatar():
    with tempfile.TemporaryDirectory() as directory:
        photo_path = Path(directory, "me.png")
        make_head_image().save(photo_path)
        return load_avatar(photo_path, (_FRAME_SIDE_PX, _FRAME_SIDE_PX))


@cache
def _render_transition(start_pose, end_pose, step):
    start_motion = _MOUTH_POSES[start_pose]
    motion = start_motion + (_MOUTH_POSES[end_pose] - start_motion) * np.float32(step / _FRAMES_PER_TRANSITION)
    return _load_photo_avatar().render(motion).copy()
