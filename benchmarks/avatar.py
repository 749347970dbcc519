"""CPU time to load an avatar, and to render each frame of real speech with captions or of idle animation.

Frames are rendered in real time, as on an appliance. The CPU's caches are cold after each sleep, so a frame costs more
than in an unpaced loop, which is also measured.
"""

import argparse
import json
import time
import tomllib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import lipgate
from lipgate_edge.avatar import DEFAULT_THEME, AvatarState, Life, Overlay, Size, load_avatar
from lipgate_models import lipsync
from lipgate_models.array_types import FloatArray
from lipgate_models.media import read_audio
from lipgate_models.rig import make_pose

FPS = 30
RECORDINGS_DIRECTORY = Path(lipgate.__file__).parent / "demo" / "lines"

type FrameInputs = Sequence[tuple[FloatArray | None, str]]  # the speech motion and the caption of each frame


def compute_speech_frames(duration_s: int) -> FrameInputs:
    """Return the frames of the demo's recordings, repeated to `duration_s`."""
    frames = []
    for name, caption in tomllib.loads((RECORDINGS_DIRECTORY / "captions.toml").read_text("utf-8")).items():
        lip_sync = lipsync.LipSync()
        samples, _ = read_audio(RECORDINGS_DIRECTORY / f"{name}.opus", resample=16000)
        motion = np.concatenate([lip_sync.push_motion(samples), lip_sync.flush_motion()])
        frames += [(motion[int(index)], caption) for index in np.arange(0, len(motion) - 1, lipsync.FPS / FPS)]
    return [frames[index % len(frames)] for index in range(duration_s * FPS)]


def measure_rendering(overlay: Overlay, frames: FrameInputs, state: AvatarState, is_paced: bool) -> dict[str, float]:
    life = Life()
    width, height = overlay.size
    cpu_times_s = []
    changed_fractions = []
    for index, (speech_motion, caption) in enumerate(frames):
        start_time = time.thread_time()
        overlay.render(life.move(index / FPS, speech_motion, state), caption, state=state)
        cpu_times_s.append(time.thread_time() - start_time)
        left, top, right, bottom = overlay.changed or (0, 0, 0, 0)
        changed_fractions.append((right - left) * (bottom - top) / (width * height))
        if is_paced:
            time.sleep(max(0, 1 / FPS - cpu_times_s[-1]))
    return {
        "mean_ms": round(1000 * float(np.mean(cpu_times_s)), 2),
        "p99_ms": round(1000 * float(np.percentile(cpu_times_s, 99)), 2),
        "core_percent": round(100 * FPS * float(np.mean(cpu_times_s)), 1),
        "screen_percent": round(100 * float(np.mean(changed_fractions)), 1),
    }


def measure_avatar(source: str, size: Size, speech_frames: FrameInputs) -> dict[str, object]:
    start_time = time.thread_time()
    overlay = Overlay(load_avatar(source, size))
    overlay.render(make_pose())
    return {
        "load_s": round(time.thread_time() - start_time, 3),
        "speaking": measure_rendering(overlay, speech_frames, "speaking", is_paced=True),
        "idle": measure_rendering(overlay, [(None, "")] * len(speech_frames), "idle", is_paced=True),
        "speaking_unpaced": measure_rendering(overlay, speech_frames, "speaking", is_paced=False),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--avatar", default=DEFAULT_THEME)
    parser.add_argument("--sizes", nargs="+", default=["800x480", "240x240", "1920x1080"], metavar="WxH")
    parser.add_argument("--seconds", type=int, default=30, help="duration of speech, and of idling, at each size")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    speech_frames = compute_speech_frames(args.seconds)
    results = {}
    for size in args.sizes:
        width, height = map(int, size.split("x"))
        results[size] = measure_avatar(args.avatar, (width, height), speech_frames)
    if args.json:
        print(json.dumps(results))
        return
    for size, measurements in results.items():
        for name, measurement in measurements.items():
            print(f"{size:10} {name:17} {measurement}")


if __name__ == "__main__":
    main()
