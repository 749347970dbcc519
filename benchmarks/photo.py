"""The photo avatar: lip gap accuracy, error against real video, and speed.

python benchmarks/photo.py DATA [--landmarker face_landmarker.task] [--avatar s1.avatar] [--sheet sheet.png] [--json]

DATA contains grid/s1, grid/s2 and grid/s4. Every tenth clip of s1 is held out from the training of all these models.
"""

import argparse
import json
import os
import tempfile
import time
from collections import defaultdict
from pathlib import Path

os.environ["OPENBLAS_NUM_THREADS"] = "1"

import cv2
import numpy as np
from PIL import Image
from skimage.data import astronaut

import lipgate
from lipgate_edge.avatar import Life
from lipgate_edge.avatar.photo import PhotoAvatar
from lipgate_models.face import visemes
from lipgate_models.lipsync import FPS, LipSync
from lipgate_models.media import read_audio, video_frames
from lipgate_models.mouth.painter import GENERATOR_PATH
from lipgate_models.portrait.personal_generator import FaceRetoucher, PersonalAvatar
from lipgate_models.portrait.reenactment import align_frame, compute_errors, select_photo_index
from lipgate_models.portrait.renderer import PortraitRenderer
from lipgate_models.portrait.tracked_video import read_face_images, split_dataset
from lipgate_models.rig import Channel, make_pose
from lipgate_models.tracker import FaceTracker

SIZE = (512, 512)
SAMPLE_RATE = 16000
BASELINE_METHOD = "warp alone"


class ReenactmentScorer:
    """Renders one photo at the landmarks of other frames, by each method."""

    def __init__(self, photo, personal_avatar):
        self._face = photo.face
        self._warp_renderer = PortraitRenderer(*photo, generator_path=None)
        self._renderer = PortraitRenderer(*photo)
        self._retoucher = personal_avatar and FaceRetoucher(personal_avatar.generator_weights, photo.face)

    def score_frame(self, frame):
        """Return each method's face error and mouth error."""
        target = align_frame(frame, self._face, self._warp_renderer)
        images = {
            BASELINE_METHOD: self._warp_renderer.render_frame(target.points),
            "painted mouth": self._renderer.render_frame(target.points),
        }
        if self._retoucher:
            retouched = self._renderer.image.copy()
            self._retoucher.retouch_frame(retouched, target.points)
            images["whole-face generator"] = retouched
        return {method: compute_errors(image, target) for method, image in images.items()}


def generate_motions(duration_s):
    """Return motion at 25 frames per second for the demo's announcements, with blinks and head movement."""
    paths = sorted((Path(lipgate.__file__).parent / "demo" / "lines").glob("*.opus"))
    audio = np.concatenate([read_audio(path, resample=SAMPLE_RATE)[0] for path in paths])[: duration_s * SAMPLE_RATE]
    life = Life()
    return [life.move(index / FPS, motion, "speaking") for index, motion in enumerate(LipSync().push_motion(audio))][
        ::2
    ]


def write_photos(data_directory, output_directory):
    """Write the astronaut and the first frame of each GRID speaker, and return their paths by name."""
    images = {"astronaut": astronaut()}
    for speaker in ("s1", "s2", "s4"):
        _, images[speaker] = next(video_frames(min((data_directory / "grid" / speaker).glob("*.mp4"))))
    paths = {name: output_directory / f"{name}.png" for name in images}
    for name, rgb in images.items():
        Image.fromarray(rgb).save(paths[name])
    return paths


def measure_lip_gap_correlation(photo_path, motions, trackers):
    avatar = PhotoAvatar(photo_path, SIZE)
    for tracker in trackers.values():
        tracker.reset()
    gaps = [[tracker.track(rgb).lip_gap for tracker in trackers.values()] for rgb in map(avatar.render, motions)]
    correlations = np.corrcoef(np.array(motions)[:, Channel.GAP], np.transpose(gaps))[0, 1:]
    return dict(zip(trackers, correlations, strict=True))


def measure_reenactment(video_paths, tracker, cache_directory, personal_avatar):
    """Return the errors when the photo is each clip's own best frame, and when it is the first clip's."""
    errors = defaultdict(list)
    first_scorer = None
    for path in video_paths:
        frames = list(read_face_images(path, tracker, cache_directory))
        photo = frames.pop(select_photo_index([frame.face for frame in frames]))
        clip_scorer = ReenactmentScorer(photo, personal_avatar)
        first_scorer = first_scorer or clip_scorer
        for photo_source, scorer in {"same clip": clip_scorer, "one for all": first_scorer}.items():
            for frame in frames[::5]:
                for method, frame_errors in scorer.score_frame(frame).items():
                    errors[photo_source, method].append(frame_errors)
    results = {}
    for (photo_source, method), values in errors.items():
        face_error, mouth_error = np.mean(values, 0)
        _, baseline_mouth_error = np.mean(errors[photo_source, BASELINE_METHOD], 0)
        results[f"{photo_source}: {method}"] = {
            "face_mse": face_error,
            "mouth_mse": mouth_error,
            "mouth_below_warp": 1 - mouth_error / baseline_mouth_error,
        }
    return results


def measure_cpu_time(function):
    start_time = time.process_time()
    function()
    return time.process_time() - start_time


def measure_frame_rate(avatar_path, motions):
    avatar = PhotoAvatar(avatar_path, SIZE)
    # The avatar skips a motion that equals the previous one.
    distinct_motions = [motion + make_pose(roll=1e-3 * (index % 2)) for index, motion in enumerate(motions)]
    return len(motions) / measure_cpu_time(lambda: [avatar.render(motion) for motion in distinct_motions])


def measure_speed(photo_paths, video_path, motions, personal_avatar_path, temporary_directory):
    portrait = Image.open(photo_paths["astronaut"])
    close_up_path = temporary_directory / "close-up.png"
    portrait.crop((130, 25, 320, 215)).resize(SIZE, Image.Resampling.BICUBIC).save(close_up_path)
    noise = np.random.default_rng(0).integers(0, 8, (6000, 8000, 3), np.uint8)
    upscaled = cv2.resize(np.asarray(portrait)[:384], (8000, 6000), interpolation=cv2.INTER_CUBIC)
    large_path = temporary_directory / "large.jpg"
    Image.fromarray(cv2.add(upscaled, noise)).save(large_path, quality=90)
    avatar_paths = photo_paths | {"face filling the frame": close_up_path}
    if personal_avatar_path:
        avatar_paths["trained"] = personal_avatar_path

    tracker = FaceTracker()
    frames = [rgb for _, rgb in video_frames(video_path)]
    tracker.track(frames[0])
    return {
        "frames_per_second": {name: measure_frame_rate(path, motions) for name, path in avatar_paths.items()},
        "seconds_to_ready": {
            "512 x 512 PNG": measure_cpu_time(lambda: PhotoAvatar(photo_paths["astronaut"], SIZE)),
            "48 MP JPEG": measure_cpu_time(lambda: PhotoAvatar(large_path, SIZE)),
        },
        "tracker": {"ms_per_frame": 1000 * measure_cpu_time(lambda: list(map(tracker.track, frames))) / len(frames)},
        "mouth_generator": {"bytes": GENERATOR_PATH.stat().st_size},
    }


def write_contact_sheet(avatar_paths, output_path):
    motions = [visemes.POSES[name] for name in ("sil", "SS", "E", "aa", "oh")]
    motions.append(make_pose(blink=1, smile=0.8, yaw=0.4))
    avatars = [PhotoAvatar(path, (320, 320)) for path in avatar_paths]
    rows = [np.hstack([avatar.render(motion).copy() for motion in motions]) for avatar in avatars]
    Image.fromarray(np.vstack(rows)).save(output_path)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--landmarker", type=Path, help="take the ground-truth landmarks from this more accurate mesh")
    parser.add_argument("--avatar", type=Path, help="the output of `lipgate train avatar` on the other clips of s1")
    parser.add_argument("--work", type=Path, help="the cache directory for face tracks")
    parser.add_argument("--sheet", type=Path, help="also write an image of each face in several poses")
    parser.add_argument("--every", type=int, default=3, help="score one held-out clip in this many")
    parser.add_argument("--no-film", action="store_true", help="skip the slow comparison with real video")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    cv2.setNumThreads(1)

    _, held_out_paths = split_dataset(sorted((args.data / "grid" / "s1").glob("*.mp4")))
    video_paths = held_out_paths[:: args.every]
    trackers = {"192 px mesh": FaceTracker()}
    if args.landmarker:
        trackers["256 px mesh"] = FaceTracker(landmarker=args.landmarker)
    *_, best_tracker = trackers.values()
    motions = generate_motions(duration_s=10)
    personal_avatar = args.avatar and PersonalAvatar.load(args.avatar)
    with tempfile.TemporaryDirectory() as directory:
        photo_paths = write_photos(args.data, Path(directory))
        results = {
            f"lip gap r, {name}": measure_lip_gap_correlation(path, motions, trackers)
            for name, path in photo_paths.items()
        }
        if not args.no_film:
            results |= measure_reenactment(video_paths, best_tracker, args.work, personal_avatar)
        results |= measure_speed(photo_paths, video_paths[0], motions[:100], args.avatar, Path(directory))
        if args.sheet:
            write_contact_sheet([*photo_paths.values(), *filter(None, [args.avatar])], args.sheet)
    if args.json:
        print(json.dumps(results, indent=2))
    else:
        for title, row in results.items():
            print(f"{title:36}", ", ".join(f"{name} {value:.4g}" for name, value in row.items()))


if __name__ == "__main__":
    main()
