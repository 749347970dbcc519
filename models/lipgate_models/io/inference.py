"""Runs a network on the CPU under LiteRT or ONNX Runtime."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lipgate_errors import InputError, ResourceError
from lipgate_models.array_types import FloatArray

RUNTIME_SUFFIXES = {"litert": ".tflite", "onnx": ".onnx"}
MODEL_SUFFIXES = (*RUNTIME_SUFFIXES.values(), ".npz")
_STDERR_FD = 2
_first_load_lock = threading.Lock()  # acquired once and never released

type _RunFunction = Callable[..., list[FloatArray]]
type _Shapes = list[tuple[int, ...]]


def get_model_file(model_path: Path, suffix: str) -> Path:
    """Return the model's file with `suffix`. `model_path` is any of its files, or their name without a suffix."""
    if not model_path.name:
        raise InputError(f"{model_path} is a directory: give the model's name, such as {model_path / 'lipsync'}")
    stem = model_path.stem if model_path.suffix in MODEL_SUFFIXES else model_path.name
    return model_path.with_name(stem + suffix)


class InferenceModel:
    """A loaded network: call it with float32 arrays to get the list of its outputs.

    If `content` is given, it is loaded instead of the file, and `path` only appears in error messages.
    Raises `ResourceError` if the file is missing, and `InputError` if it or `runtime` is invalid.
    """

    def __init__(self, path: Path, runtime: str = "litert", content: bytes = b"") -> None:
        if runtime not in RUNTIME_SUFFIXES:
            raise InputError(f"unknown runtime {runtime!r}: choose {' or '.join(RUNTIME_SUFFIXES)}")
        model_file = get_model_file(path, RUNTIME_SUFFIXES[runtime])
        content = content or _read_model_file(model_file)
        load_model = _load_litert if runtime == "litert" else _load_onnx
        self.run, self.input_shapes = load_model(model_file, content)

    def __call__(self, *inputs: FloatArray) -> list[FloatArray]:
        return self.run(*inputs)


def _read_model_file(model_file: Path) -> bytes:
    if not model_file.is_file():
        raise ResourceError(f"there is no model at {model_file}")
    content = model_file.read_bytes()
    if not content:
        raise InputError(f"{model_file} is empty: copy it again")
    return content


def _load_litert(model_file: Path, content: bytes) -> tuple[_RunFunction, _Shapes]:
    from ai_edge_litert.interpreter import Interpreter

    try:
        interpreter: Any = Interpreter(model_content=content, num_threads=1)
        with _suppress_startup_banner():
            interpreter.allocate_tensors()
    except (ValueError, RuntimeError) as error:
        raise InputError(f"{model_file} is not a LiteRT model: {str(error).strip()}") from None
    input_indices = [tensor["index"] for tensor in interpreter.get_input_details()]
    output_indices = [tensor["index"] for tensor in interpreter.get_output_details()]
    # Bound once, because attribute lookups are a measurable part of a 20 ms lip-sync step.
    set_tensor = interpreter.set_tensor
    get_tensor = interpreter.get_tensor
    invoke = interpreter.invoke

    def run_model(*inputs: FloatArray) -> list[FloatArray]:
        for position, array in enumerate(inputs):
            set_tensor(input_indices[position], array)
        invoke()
        return list(map(get_tensor, output_indices))

    return run_model, [tuple(tensor["shape"]) for tensor in interpreter.get_input_details()]


@contextmanager
def _suppress_startup_banner() -> Iterator[None]:
    """Hide the line that LiteRT writes to standard error on first use in a process. No setting disables it."""
    if not _first_load_lock.acquire(blocking=False):
        yield
        return
    with open(os.devnull, "wb") as null_device, open(os.dup(_STDERR_FD), "wb") as saved_stderr:
        os.dup2(null_device.fileno(), _STDERR_FD)
        try:
            yield
        finally:
            os.dup2(saved_stderr.fileno(), _STDERR_FD)


def _load_onnx(model_file: Path, content: bytes) -> tuple[_RunFunction, _Shapes]:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read once, at import
    try:
        import onnxruntime
    except ImportError:
        raise InputError("ONNX Runtime is not installed: install lipgate with its `onnx` extra") from None

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    try:
        session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
    except Exception as error:  # ONNX Runtime's exceptions share no narrower base class
        raise InputError(f"{model_file} is not an ONNX model: {error}") from None
    input_names = [tensor.name for tensor in session.get_inputs()]

    def run_model(*inputs: FloatArray) -> list[FloatArray]:
        outputs: list[FloatArray] = session.run(None, dict(zip(input_names, inputs, strict=True)))
        return outputs

    return run_model, [tuple(tensor.shape) for tensor in session.get_inputs()]
