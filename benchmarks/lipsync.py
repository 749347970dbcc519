"""Size, speed and accuracy of each lip-sync model, with HeadAudio's speed from the same run.

DATA holds `lipscore/`. TOOLS holds the scorer, `lipscore.py`, and the peer's timer, `headaudio_speed.mjs`.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import lipgate
from lipgate_models.io.inference import RUNTIME_SUFFIXES, get_model_file
from lipgate_models.lipsync import FPS, engine
from lipgate_models.media import read_audio
from lipgate_models.patterns import engine as patterns
from lipgate_models.rig import Channel

RECORDINGS_DIRECTORY = Path(lipgate.__file__).parent / "demo" / "lines"


def measure_push_cost(options: dict, sample_rate: int = 16000) -> float:
    """CPU seconds for a second of speech in 20 ms chunks, landmarks included; the best of three, as for the peer."""
    speech, sync, costs = (
        read_audio(RECORDINGS_DIRECTORY / "notice.opus", resample=sample_rate)[0],
        lipgate.LipSync(sample_rate, **options),
        [],
    )
    for _ in range(3):
        started = time.process_time()
        for offset in range(0, len(speech), sample_rate // FPS):
            for frame in sync.push(speech[offset : offset + sample_rate // FPS]):
                frame.landmarks  # noqa: B018
        costs.append((time.process_time() - started) * sample_rate / len(speech))
    return round(min(costs), 5)


def measure_headaudio_cost(tools: Path) -> float:
    with tempfile.TemporaryDirectory() as directory:
        install = ["npm", "install", "--silent", "--prefix", directory, "@met4citizen/headaudio@0.1.0"]
        subprocess.run(install, check=True, stdout=subprocess.DEVNULL)
        read_audio(RECORDINGS_DIRECTORY / "notice.opus", resample=16000)[0].tofile(
            samples := Path(directory, "speech.f32")
        )
        return float(subprocess.check_output(["node", tools / "headaudio_speed.mjs", directory, samples]))


def measure_accuracy(options: dict, clips: Path, tools: Path) -> dict:
    with tempfile.TemporaryDirectory() as directory:
        flags = [f"--{name}={value}" for name, value in options.items()]
        animate = [sys.executable, "-m", "lipgate", "animate", *sorted((clips / "clips").iterdir())]
        subprocess.run([*animate, "-o", directory, "--format", "landmarks", *flags], check=True)
        return json.loads(subprocess.check_output([sys.executable, tools / "lipscore.py", clips, directory, "--json"]))


def measure_drift() -> dict:
    """How far the last pass of a line, repeated for an hour, is from the second."""
    line, sync = read_audio(RECORDINGS_DIRECTORY / "notice.opus", resample=16000)[0][: 19 * 16000], lipgate.LipSync()
    passes = [sync.push_motion(line)[:, Channel.GAP] for _ in range(3600 // 19 + 1)]
    return {"mean_gap_difference": round(float(np.abs(passes[-1] - passes[1]).mean()), 5)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("tools", type=Path)
    parser.add_argument("--work", type=Path, help="the training's work directory, for its float and pruned models")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    models = {name: {"model": args.work / name} for name in ("float", "pruned") if args.work} | {
        "int8": {"model": engine.DEFAULT_MODEL_PATH},
        "int8, ONNX Runtime": {"model": engine.DEFAULT_MODEL_PATH, "runtime": "onnx"},
        "patterns": {"model": patterns.DEFAULT_MODEL_PATH, "engine": "patterns"},
    }
    peer, ours = (
        measure_headaudio_cost(args.tools),
        {sample_rate: measure_push_cost({}, sample_rate) for sample_rate in (16000, 22050, 48000)},
    )
    result = {"speed": {"headaudio": peer, **ours, "ratio": round(ours[16000] / peer, 2)}, "an hour": measure_drift()}
    for name, options in models.items():
        file = get_model_file(options["model"], RUNTIME_SUFFIXES[options.get("runtime", "litert")])
        cost = {"kb": file.stat().st_size // 1000, "cpu": measure_push_cost(options)}
        result[name] = cost | measure_accuracy(options, args.data / "lipscore", args.tools)
    print(json.dumps(result) if args.json else "\n".join(f"{name:20}{row}" for name, row in result.items()))


if __name__ == "__main__":
    main()
