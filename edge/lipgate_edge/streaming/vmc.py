"""Frame output in the Virtual Motion Capture protocol (OSC over UDP), which VTuber programs receive."""

import contextlib
import socket
import struct
from collections.abc import Iterator
from typing import override

import numpy as np

from lipgate_edge.streaming.frame_scheduler import TimedFrame
from lipgate_edge.streaming.outputs import FrameOutput
from lipgate_errors import InputError, ResourceError
from lipgate_models.array_types import FloatArray
from lipgate_models.face import blendshapes, visemes
from lipgate_models.rig import Channel

DEFAULT_VMC_PORT = 39539
MAX_DATAGRAM_BYTES = 1400  # avoids IP fragmentation

_OSC_TIME_TAG_IMMEDIATE = 1
_VISEME_WEIGHTS_BY_VOWEL: dict[str, dict[str, float]] = {  # the five mouth shapes of VRM
    "A": {"aa": 1, "kk": 0.35, "nn": 0.3, "TH": 0.3, "DD": 0.2},
    "I": {"ih": 1, "SS": 0.6, "DD": 0.3, "CH": 0.3, "FF": 0.25, "kk": 0.2, "nn": 0.2, "TH": 0.2},
    "U": {"ou": 1, "RR": 0.6, "CH": 0.4},
    "E": {"E": 1},
    "O": {"oh": 1},
}
_VISEME_TO_VOWEL_MATRIX = np.array(
    [[weights.get(viseme, 0) for weights in _VISEME_WEIGHTS_BY_VOWEL.values()] for viseme in visemes.NAMES], np.float32
)
_FULL_VOWEL_GAP = 0.25  # below this lip gap, the vowel weights fade linearly to 0
_MOUTH_BLENDSHAPE_PREFIXES = ("jaw", "mouth", "tongue")  # the receiver's own tracking drives the eyes and brows


class VmcOutput(FrameOutput):
    """Sends VRM vowels, or ARKit blendshapes with `use_arkit`. Raises a LipgateError if `host` cannot be resolved."""

    def __init__(self, host: str, port: int, use_arkit: bool = False) -> None:
        try:
            addresses = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)
        except OSError as error:
            raise ResourceError(f"cannot resolve the VMC receiver {host}: {error.strerror}") from None
        except UnicodeError:
            raise InputError(f"the VMC receiver {host!r} is not a valid host name") from None
        ipv4_addresses = [address for address in addresses if address[0] == socket.AF_INET]
        family, _, _, _, socket_address = (ipv4_addresses or addresses)[0]  # most receivers listen only on IPv4
        self._address: tuple[object, ...] = socket_address
        self._socket = socket.socket(family, socket.SOCK_DGRAM)
        self._use_arkit = use_arkit

    @override
    def send_frame(self, timed_frame: TimedFrame) -> None:
        with contextlib.suppress(OSError):  # the receiver or the network may be temporarily unavailable
            for datagram in encode_datagrams(timed_frame.frame.t, timed_frame.frame.motion, self._use_arkit):
                self._socket.sendto(datagram, self._address)

    def close(self) -> None:
        self._socket.close()


def encode_datagrams(t: float, motion: FloatArray, use_arkit: bool) -> Iterator[bytes]:
    """Yield one frame as OSC bundles of at most MAX_DATAGRAM_BYTES."""
    weights = _compute_arkit_weights(motion) if use_arkit else _compute_vowel_weights(motion)
    weight_prefix = _encode_string("/VMC/Ext/Blend/Val") + _encode_string(",sf")
    messages = [
        _encode_string("/VMC/Ext/OK") + _encode_string(",i") + struct.pack(">i", 1),
        _encode_string("/VMC/Ext/T") + _encode_string(",f") + struct.pack(">f", t),
        *(weight_prefix + _encode_string(name) + struct.pack(">f", weight) for name, weight in weights.items()),
        _encode_string("/VMC/Ext/Blend/Apply") + _encode_string(","),
    ]
    bundle_header = _encode_string("#bundle") + struct.pack(">Q", _OSC_TIME_TAG_IMMEDIATE)
    bundle = bundle_header
    for message in messages:
        element = struct.pack(">i", len(message)) + message
        if len(bundle) + len(element) > MAX_DATAGRAM_BYTES:
            yield bundle
            bundle = bundle_header
        bundle += element
    yield bundle


def _encode_string(text: str) -> bytes:
    """Return an OSC string: null-terminated, and padded to a multiple of four bytes."""
    encoded = text.encode()
    return encoded + b"\0" * (4 - len(encoded) % 4)


def _compute_arkit_weights(motion: FloatArray) -> dict[str, float]:
    weights = zip(blendshapes.NAMES, blendshapes.compute_weights(motion).tolist(), strict=True)
    return {
        name[0].upper() + name[1:]: weight for name, weight in weights if name.startswith(_MOUTH_BLENDSHAPE_PREFIXES)
    }


def _compute_vowel_weights(motion: FloatArray) -> dict[str, float]:
    weights = visemes.compute_weights(motion) @ _VISEME_TO_VOWEL_MATRIX * min(motion[Channel.GAP] / _FULL_VOWEL_GAP, 1)
    return dict(zip(_VISEME_WEIGHTS_BY_VOWEL, weights.tolist(), strict=True))
