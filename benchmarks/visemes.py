"""How often the top viseme in the middle of a phone is that phone's own.

DATA is a corpus of <speaker>/<clip>.opus with phones.tsv (clip, start, end, phone). Half of its speakers are scored.
`--fit` instead rewrites the table of spoken visemes from the other half; do that whenever the weights change.
"""

import argparse
import csv
import json
from collections import defaultdict
from pathlib import Path

import numpy as np

from lipgate_models.array_types import FloatArray
from lipgate_models.face import visemes
from lipgate_models.lipsync import FPS, LipSync
from lipgate_models.media import read_audio
from lipgate_models.rig import Channel

# fmt: off
PHONES_BY_VISEME = {
    "sil": "SIL", "PP": "P B M", "FF": "F V", "TH": "TH DH", "DD": "T D", "kk": "K G", "CH": "CH JH SH", "SS": "S Z",
    "nn": "N L", "RR": "R ER", "aa": "AA AY", "E": "EH AE EY", "ih": "IH IY", "oh": "OW AO", "ou": "UW W UH",
}
# fmt: on
HELD_POSE_FRACTION = (
    0.15  # of the held pose in a spoken one; it keeps apart the visemes that the model hardly tells apart
)


def collect_motion(corpus_directory: Path, speaker_half: int, clip_count: int) -> dict[str, FloatArray]:
    """Return, for each viseme, the model's motion in the middle of its phones."""
    clips = defaultdict(list)
    motion_by_viseme = defaultdict(list)
    sync = LipSync()
    with (corpus_directory / "phones.tsv").open() as file:
        for row in csv.DictReader(file, delimiter="\t"):
            clips[row["clip"]].append((row["phone"], round((float(row["start"]) + float(row["end"])) / 2 * FPS)))
    speakers = sorted({Path(clip).parent for clip in clips})[speaker_half::2]
    selected_clips = [clip for clip in clips if Path(clip).parent in speakers]
    for clip in selected_clips[:: max(len(selected_clips) // clip_count, 1)]:
        audio, _ = read_audio(corpus_directory / f"{clip}.opus", resample=16000)
        motion = np.concatenate([sync.push_motion(audio), sync.flush_motion()])
        for phone, frame in clips[clip]:
            motion_by_viseme[phone].extend(motion[frame : frame + 1])
    return {
        name: np.array([row for phone in PHONES_BY_VISEME[name].split() for row in motion_by_viseme[phone]])
        for name in visemes.NAMES
    }


def write_spoken_poses(motion_by_viseme: dict[str, FloatArray]) -> None:
    rows = [["viseme", *(channel.name.lower() for channel in Channel if channel < Channel.BROW)]]
    for name, held_pose in visemes.POSES.items():
        spoken_pose = (
            held_pose
            if name == "sil"
            else HELD_POSE_FRACTION * held_pose + (1 - HELD_POSE_FRACTION) * np.median(motion_by_viseme[name], axis=0)
        )
        rows.append([name, *(f"{value:.3f}" for value in spoken_pose[: Channel.BROW])])
    visemes.SPOKEN_POSES_PATH.write_text("".join("\t".join(row) + "\n" for row in rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--clips", type=int, default=80)
    parser.add_argument("--fit", action="store_true")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    motion_by_viseme = collect_motion(args.data, int(args.write_spoken_poses), args.clips)
    if args.write_spoken_poses:
        write_spoken_poses(motion_by_viseme)
        return
    recall = {
        name: np.mean(visemes.compute_weights(motion_by_viseme[name]).argmax(1) == index)
        for index, name in enumerate(visemes.NAMES)
    }
    recall = {name: round(float(value), 2) for name, value in {**recall, "mean": np.mean([*recall.values()])}.items()}
    print(json.dumps(recall) if args.json else "  ".join(f"{name} {value:.2f}" for name, value in recall.items()))


if __name__ == "__main__":
    main()
