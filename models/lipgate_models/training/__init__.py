"""Code that all training scripts share. Only training code imports torch."""

from importlib.util import find_spec

from lipgate_errors import ResourceError


def require_training_extra() -> None:
    """Raise `ResourceError` unless the packages of the `train` extra are installed."""
    if not all(map(find_spec, ("torch", "litert_torch", "ai_edge_quantizer"))):
        raise ResourceError("training needs PyTorch and the exporters: install lipgate with its `train` extra")
