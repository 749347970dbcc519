import numpy as np
import pytest

from lipgate_errors import InputError
from lipgate_link.pcm import iter_pcm_chunks
from tests.support.speech import encode_wav


@pytest.mark.parametrize(
    ("audio", "expected_message"),
    [
        ("hello.wav", "not text or a path"),
        (encode_wav(np.zeros(10)), "WAV file"),
        (np.zeros((100, 2), np.float32), "one channel"),
        (np.arange(100), "not int64"),
        (np.array([20000.0]), "from -1 to 1"),
        ([0.1, float("nan")], "from -1 to 1"),
    ],
)
def test_invalid_audio_is_rejected(audio, expected_message):
    with pytest.raises(InputError, match=expected_message):
        list(iter_pcm_chunks(audio))


def test_supported_representations_give_identical_pcm():
    pcm = b"\x00\x40\xff\x7f"
    floats = np.array([0.5, 1.2])
    for audio in pcm, [pcm[:1], b"", pcm[1:]], floats, floats[None], list(floats), np.array([16384, 32767], ">i2"):
        assert b"".join(iter_pcm_chunks(audio)) == pcm
