"""The downmix to mono keeps the voice."""

import io
import struct

import av
import numpy as np
import pytest

from lipgate_models.media import read_audio
from tests.support.encoding import ShortReadPipe, build_wav
from tests.support.speech import encode_pcm, encode_wav, load_speech

SAMPLE_RATE = 16000
VOICE = load_speech("going-up", SAMPLE_RATE) / 4
TIMES = np.arange(len(VOICE)) / SAMPLE_RATE
PCM_SUBFORMAT = bytes.fromhex("0100000000001000800000aa00389b71")


def generate_noise(seed):
    return np.random.default_rng(seed).normal(0, VOICE.std(), len(VOICE))


def generate_music():
    """Return a chord with harmonics that has twice the voice's amplitude."""
    chord = sum(
        np.sin(2 * np.pi * hz * harmonic * TIMES) / harmonic for hz in (196, 247, 294) for harmonic in (1, 2, 3)
    )
    return chord * 2 * VOICE.std() / chord.std()


def downmix_channels(channels, stream_type=io.BytesIO):
    return read_audio(stream_type(encode_wav(np.column_stack(channels))))[0]


def measure_gain(mono, signal):
    return np.dot(mono, signal) / np.dot(signal, signal)


@pytest.mark.parametrize(
    "gains", [(1, 0), (0, 1), (1, 1), (1, -1), (0, 0, 1, 0, 0, 0), (0, 0, 0, 1, 0, 0), (1, 1, -1, -1)]
)
def test_silent_and_inverted_channels_have_no_effect(gains):
    np.testing.assert_allclose(downmix_channels([VOICE * gain for gain in gains]), VOICE, atol=1e-4)


# A pipe is mixed without lookahead, so the voice's first frames are lost before the inversion is detected.
@pytest.mark.parametrize(("stream_type", "tolerance"), [(io.BytesIO, 0.01), (ShortReadPipe, 0.1)])
@pytest.mark.parametrize(
    "common_signal",
    [0.2, 0.2 * np.sin(2 * np.pi * 50 * TIMES), generate_music(), generate_noise(0)],
    ids=["dc", "hum", "music", "noise"],
)
def test_inverted_voice_survives_a_signal_common_to_both_channels(common_signal, stream_type, tolerance):
    mono = downmix_channels([common_signal + VOICE, common_signal - VOICE], stream_type)
    assert measure_gain(mono - common_signal, VOICE) == pytest.approx(1, abs=tolerance)


@pytest.mark.parametrize("sample_rate", [8000, 44100, 96000])
def test_inverted_voice_survives_hum_at_any_sample_rate(sample_rate):
    voice = load_speech("going-up", sample_rate) / 4
    hum = 0.2 * np.sin(2 * np.pi * 50 * np.arange(len(voice)) / sample_rate)
    mono, _ = read_audio(io.BytesIO(encode_wav(np.column_stack([hum + voice, hum - voice]), sample_rate)))
    np.testing.assert_allclose(mono, hum + voice, atol=1e-4)


def test_inverted_voice_survives_a_long_introduction():
    music = np.tile(generate_music(), 20)
    voice = np.pad(VOICE, (len(music) - len(VOICE), 0))
    assert measure_gain(downmix_channels([music + voice, music - voice]) - music, voice) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(
    "channels",
    [
        [generate_noise(1) / 4, generate_noise(2) / 4, VOICE, -VOICE],
        [VOICE, -VOICE, generate_music() / 4, 0 * VOICE, 0 * VOICE, 0 * VOICE],
    ],
    ids=["after two other channels", "beside a centre channel"],
)
def test_inverted_pair_among_other_channels_does_not_cancel(channels):
    assert measure_gain(downmix_channels(channels), VOICE) > 0.2  # the weight of one channel is 0.33 and 0.23


def test_inverted_channel_of_lower_gain_is_left_out():
    np.testing.assert_allclose(downmix_channels([VOICE, -VOICE / 2]), VOICE, atol=1e-4)


def test_centred_voice_survives_inverted_music():
    music = 3 * generate_music()
    assert measure_gain(downmix_channels([VOICE + music, VOICE - music]) - music, VOICE) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("stream_type", [io.BytesIO, ShortReadPipe])
@pytest.mark.parametrize(
    "channels",
    [(VOICE + generate_noise(1), VOICE + generate_noise(2)), (generate_music(), VOICE + generate_noise(1) / 4)],
    ids=["centred voice", "panned voice"],
)
def test_ordinary_stereo_is_averaged(channels, stream_type):
    np.testing.assert_allclose(downmix_channels(channels, stream_type), np.mean(channels, axis=0), atol=1e-4)


def test_quiet_voice_on_the_second_channel_is_kept():
    silence = np.zeros_like(VOICE)
    mono = downmix_channels([np.concatenate([VOICE, silence]), np.concatenate([silence, VOICE / 10])])
    assert np.corrcoef(mono[len(VOICE) :], VOICE)[0, 1] > 0.99


def encode_flac(channels, layout):
    file = io.BytesIO()
    with av.open(file, "w", format="flac") as container:
        stream = container.add_stream("flac", SAMPLE_RATE, layout=layout)
        frame = av.AudioFrame.from_ndarray(np.array(channels, np.float32), "fltp", layout)
        frame.sample_rate = SAMPLE_RATE
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def encode_labelled_wav(channels, channel_mask):
    extension = struct.pack("<HHI", 22, 16, channel_mask) + PCM_SUBFORMAT
    data = encode_pcm(np.column_stack(channels))
    return build_wav(data, channel_count=len(channels), format_tag=0xFFFE, extension=extension)


@pytest.mark.parametrize(
    ("encode_channels", "channel_count", "centre_index"),
    [
        pytest.param(lambda channels: encode_flac(channels, "5.1"), 6, 2, id="5.1 FLAC"),
        pytest.param(lambda channels: encode_labelled_wav(channels, 0x3F), 6, 2, id="5.1 WAV"),
        pytest.param(lambda channels: encode_labelled_wav(channels, 0x3C), 4, 0, id="WAV with the centre first"),
        pytest.param(lambda channels: encode_wav(np.column_stack(channels)), 6, 2, id="unlabelled WAV"),
    ],
)
def test_centre_channel_dominates_surround_noise(encode_channels, channel_count, centre_index):
    channels = [VOICE if index == centre_index else generate_noise(index) for index in range(channel_count)]
    mono, _ = read_audio(io.BytesIO(encode_channels(channels)))
    assert np.corrcoef(mono, VOICE)[0, 1] > 0.8  # The mean of the channels gives at most 0.5.
