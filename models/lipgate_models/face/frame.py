"""One frame of face motion and its views."""

from lipgate_models.array_types import FloatArray
from lipgate_models.face import blendshapes, faps, landmarks, visemes
from lipgate_models.rig import Channel


class Frame:
    """The face at second `t` of the audio. Each view is computed from `motion` when it is read."""

    __slots__ = ("motion", "t")

    def __init__(self, t: float, motion: FloatArray) -> None:
        self.t = t
        self.motion = motion

    def __repr__(self) -> str:
        return f"Frame(t={self.t:.2f}, jaw={self.jaw:.2f})"

    @property
    def jaw(self) -> float:
        """0 (closed) to 1."""
        return float(self.motion[Channel.JAW])

    @property
    def landmarks(self) -> FloatArray:
        """(68, 2) in iBUG order; y points down, and the outer eye corners are 1 apart."""
        return landmarks.compute_landmarks(self.motion)

    @property
    def visemes(self) -> dict[str, float]:
        """The weights of the 15 visemes, which sum to 1."""
        return dict(zip(visemes.NAMES, visemes.compute_weights(self.motion).tolist(), strict=True))

    @property
    def blendshapes(self) -> dict[str, float]:
        """The weights of ARKit's 52 blendshapes."""
        return dict(zip(blendshapes.NAMES, blendshapes.compute_weights(self.motion).tolist(), strict=True))

    @property
    def faps(self) -> dict[str, float]:
        """MPEG-4's low-level facial animation parameters."""
        return dict(zip(faps.NAMES, faps.compute_faps(self.motion).tolist(), strict=True))
