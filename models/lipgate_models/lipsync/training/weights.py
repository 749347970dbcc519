"""A trained network's files: `.tflite` and `.onnx` to run, and `.npz` to train further."""

from pathlib import Path

import numpy as np
import torch

from lipgate_errors import InputError
from lipgate_models.dsp.framing import STEP_SAMPLES
from lipgate_models.io.atomic import open_atomic
from lipgate_models.io.inference import get_model_file
from lipgate_models.lipsync.training.network import LipSyncNetwork
from lipgate_models.lipsync.training.step import StreamingStep
from lipgate_models.lipsync.training.teacher import CoarticulationTeacher
from lipgate_models.training import export

FORMAT_VERSION = 1


def save_checkpoint(network: LipSyncNetwork, teacher: CoarticulationTeacher, model_path: Path) -> None:
    arrays = {name: tensor.numpy() for name, tensor in _combine_modules(network, teacher).state_dict().items()}
    halved = {name: array.astype(np.float16) if array.ndim == 2 else array for name, array in arrays.items()}
    with open_atomic(get_model_file(model_path, ".npz")) as file:
        np.savez_compressed(file, format=FORMAT_VERSION, **halved)


def load_checkpoint(model_path: Path) -> tuple[LipSyncNetwork, CoarticulationTeacher]:
    with np.load(get_model_file(model_path, ".npz")) as stored:
        if stored.get("format") != FORMAT_VERSION:
            raise InputError(f"{model_path} is not a lip-sync network that this lipgate can train")
        tensors = {name: torch.from_numpy(stored[name]) for name in stored if name != "format"}
    network = LipSyncNetwork(
        tuple(len(tensors[f"network.{block}.norm.weight"]) for block in ("first", "second", "last"))
    )
    teacher = CoarticulationTeacher().requires_grad_(False)
    _combine_modules(network, teacher).load_state_dict(tensors)
    return network, teacher


def export_network(network: LipSyncNetwork, model_path: Path, *, int8: bool = True) -> None:
    step = StreamingStep(network)
    example = [torch.zeros(STEP_SAMPLES), torch.zeros(1, sum(step.sizes))]
    export.export_litert(step, example, get_model_file(model_path, ".tflite"), int8=int8, float_module_name="Mel")
    if int8:
        export.export_onnx(
            step, example, get_model_file(model_path, ".onnx"), float_weights=list(step.mel.parameters())
        )


def _combine_modules(network: LipSyncNetwork, teacher: CoarticulationTeacher) -> torch.nn.Module:
    return torch.nn.ModuleDict({"network": network, "teacher": teacher})
