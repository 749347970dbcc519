"""Exports a torch module to the LiteRT and ONNX files that `io.inference` runs."""

import io
import os
import tempfile
import warnings
from collections.abc import Generator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path

import torch
from torch import Tensor, nn

from lipgate_models.io.atomic import open_atomic

_MIN_QUANTISED_WEIGHT_COUNT = 1024
_INT8_MAX = 127


@contextmanager
def _suppress_output() -> Generator[None]:
    """The converters log every pass. They report failures as exceptions, which still propagate."""
    with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        yield


@_suppress_output()
def export_litert(
    module: nn.Module, example_inputs: Sequence[Tensor], output_path: Path, *, int8: bool, float_module_name: str = ""
) -> None:
    """With `int8`, weights are stored and multiplied as int8, except in the submodule of class `float_module_name`."""
    import litert_torch
    from ai_edge_quantizer import Quantizer, qtyping, recipe

    with tempfile.TemporaryDirectory() as directory:
        float_path = Path(directory, "float.tflite")
        litert_torch.convert(module.eval(), tuple(example_inputs)).export(str(float_path))
        content = float_path.read_bytes()
        if int8:
            quantiser = Quantizer(str(float_path), recipe.dynamic_wi8_afp32())
            if float_module_name:
                operations = qtyping.TFLOperationName.ALL_SUPPORTED
                quantiser.update_quantization_recipe(
                    f".*{float_module_name}.*", operations, algorithm_key="no_quantize"
                )
            content = quantiser.quantize().quantized_model
    with open_atomic(output_path) as file:
        file.write(content)


@_suppress_output()
def export_onnx(
    module: nn.Module, example_inputs: Sequence[Tensor], output_path: Path, *, float_weights: Sequence[Tensor] = ()
) -> None:
    """Weights other than `float_weights` are stored as int8. All are multiplied as floats."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnx
    from onnx import helper, numpy_helper

    with tempfile.TemporaryDirectory() as directory:
        float_path = Path(directory, "float.onnx")
        torch.onnx.export(module.eval(), tuple(example_inputs), float_path, dynamo=False, opset_version=17)
        model = onnx.load(float_path)
    float_sizes = {weight.numel() for weight in float_weights}  # the exporter renames and transposes weights
    for initialiser in list(model.graph.initializer):
        weight = torch.tensor(numpy_helper.to_array(initialiser))
        if weight.ndim < 2 or weight.numel() < _MIN_QUANTISED_WEIGHT_COUNT or weight.numel() in float_sizes:
            continue
        scale = weight.abs().flatten(1).amax(1).clamp(min=1e-12) / _INT8_MAX
        quantised = (weight.transpose(0, -1) / scale).round().transpose(0, -1).to(torch.int8)
        inputs = {f"{initialiser.name}.int8": quantised, f"{initialiser.name}.scale": scale}
        model.graph.node.insert(0, helper.make_node("DequantizeLinear", list(inputs), [initialiser.name], axis=0))
        model.graph.initializer.remove(initialiser)
        model.graph.initializer.extend(numpy_helper.from_array(value.numpy(), name) for name, value in inputs.items())
    with open_atomic(output_path) as file:
        file.write(model.SerializeToString())
