"""`save FILE` records the output of the shipped models and the renderer; `check FILE` compares another machine's."""

import platform
import sys
from pathlib import Path

import numpy as np

from lipgate_edge.avatar import DEFAULT_THEME, load_avatar
from lipgate_models.io.inference import InferenceModel
from lipgate_models.lipsync import ENGINES, LipSync
from lipgate_models.media import read_audio
from lipgate_models.rig import Channel, make_pose

SAMPLE_RATE_HZ = 16000
MIN_GAP_DEVIATION = 0.05
MAX_MEAN_DIFFERENCES = {"network": 0.01, "patterns": 0.01, "image": 0.5}  # int8 kernels round differently
MAX_RELATIVE_DIFFERENCE = 0.05  # for the other networks


def run_on_noise(path):
    model = InferenceModel(path)
    generator = np.random.default_rng(0)
    output = model(*(generator.random(shape, np.float32) for shape in model.input_shapes))[0]
    return output / np.abs(output).mean()


def compute_outputs(samples):
    outputs = {engine: LipSync(SAMPLE_RATE_HZ, engine=engine).push_motion(samples) for engine in ENGINES}
    for engine, motion in outputs.items():
        if (deviation := motion[:, Channel.GAP].std()) < MIN_GAP_DEVIATION:
            sys.exit(f"the lip gap of engine={engine} has a standard deviation of only {deviation:.3f}")
    for path in sorted(Path("models").rglob("*.tflite")):
        if not path.stem.startswith(("lipsync", "patterns")):
            outputs[str(path)] = run_on_noise(path)
    outputs["image"] = load_avatar(DEFAULT_THEME, (240, 240)).render(make_pose(jaw=0.5, gap=0.6)).astype(float)
    return outputs


action, archive_path = sys.argv[1:]
if action == "save":
    samples, _ = read_audio(Path("lipgate/demo/lines/welcome.opus"), resample=SAMPLE_RATE_HZ)
    np.savez(archive_path, samples=samples, **compute_outputs(samples))
else:
    expected = np.load(archive_path)
    for name, output in compute_outputs(expected["samples"]).items():
        difference = np.abs(output - expected[name]).mean()
        print(f"{name} on {platform.machine()}, NumPy {np.__version__}: mean difference {difference:.5f}")
        if not difference <= (tolerance := MAX_MEAN_DIFFERENCES.get(name, MAX_RELATIVE_DIFFERENCE)):
            sys.exit(f"that is over the tolerance of {tolerance}")
