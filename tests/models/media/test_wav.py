"""Concatenated WAVs, and the variants of WAV: each is decoded correctly or refused."""

import io
import struct
from functools import partial

import av
import numpy as np
import pytest

from lipgate_models.media import MediaError, read_audio
from tests.support.encoding import ShortReadPipe, build_wav, encode_speech
from tests.support.speech import encode_pcm, load_speech

SAMPLE_RATE = 16000
SPEECH = load_speech("going-up", SAMPLE_RATE)
PCM = encode_pcm(SPEECH)
PLACEHOLDER_BYTES = 0x7FFFF000
INFO_CHUNK = b"LIST\x04\0\0\0INFO"
STREAM_TYPES = [io.BytesIO, ShortReadPipe]


def mux_speech(container_format, codec, sample_rate=SAMPLE_RATE, **container_options):
    file = io.BytesIO()
    with av.open(file, "w", format=container_format, container_options=container_options) as container:
        stream = container.add_stream(codec, sample_rate, layout="mono")
        frame = av.AudioFrame.from_ndarray(SPEECH[None], "fltp", "mono")
        frame.sample_rate = SAMPLE_RATE
        frame.pts = 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def assert_is_speech(samples):
    assert len(samples) == pytest.approx(len(SPEECH), abs=0.1 * SAMPLE_RATE)
    assert np.corrcoef(samples[:SAMPLE_RATE], SPEECH[:SAMPLE_RATE])[0, 1] > 0.95


@pytest.mark.parametrize("data_bytes", [0, PLACEHOLDER_BYTES])
@pytest.mark.parametrize("trailer", [b"", INFO_CHUNK])
@pytest.mark.parametrize("max_read_bytes", [1, 5, 7, 50, 1 << 20])
def test_headers_of_streamed_wavs_are_not_decoded_as_audio(data_bytes, trailer, max_read_bytes):
    parts = [PCM[8000:8100], b"", b"RIFF....WAVxLISTRR", PCM[9000:9100] + b"RI"]
    data = b"".join(build_wav(part, data_bytes=data_bytes) + trailer for part in parts)
    for stream in (io.BytesIO(data), ShortReadPipe(data, max_read_bytes)):
        assert encode_pcm(read_audio(stream)[0]) == b"".join(parts)


@pytest.mark.parametrize("stream_type", STREAM_TYPES)
@pytest.mark.parametrize("options", [{}, {"data_bytes": PLACEHOLDER_BYTES}])
def test_concatenated_wavs_may_differ_in_rate_and_channels(stream_type, options):
    stereo_pcm = encode_pcm(load_speech("going-up", 22050).repeat(2))
    data = build_wav(PCM, **options) + build_wav(stereo_pcm, 22050, channel_count=2, **options)
    samples, sample_rate = read_audio(stream_type(data))
    assert sample_rate == SAMPLE_RATE
    assert_is_speech(samples[len(SPEECH) :])


@pytest.mark.parametrize("stream_type", STREAM_TYPES)
def test_wav_after_trailing_metadata_is_read(stream_type):
    plain_wav = build_wav(PCM)
    with_cue_chunk = b"RIFF" + struct.pack("<I", len(plain_wav) + 4) + plain_wav[8:] + b"cue \x04" + bytes(7)
    data = with_cue_chunk + plain_wav + b"TAG" + bytes(125) + plain_wav
    assert encode_pcm(read_audio(stream_type(data))[0]) == 3 * PCM


@pytest.mark.parametrize("stream_type", STREAM_TYPES)
def test_length_that_counts_the_header_does_not_consume_the_next_header(stream_type):
    data = 2 * build_wav(PCM, data_bytes=len(PCM) + 44)
    assert encode_pcm(read_audio(stream_type(data))[0]) == 2 * PCM


def encode_big_endian_int24():
    return (SPEECH * 2**30).astype(">i4").view(np.uint8).reshape(-1, 4)[:, :3].tobytes()


VARIANTS = {
    "RIFX 16": lambda: build_wav((SPEECH * 2**14).astype(">i2").tobytes(), byte_order=">"),
    "RIFX 24": lambda: build_wav(encode_big_endian_int24(), sample_bits=24, byte_order=">"),
    "RIFX float": lambda: build_wav(SPEECH.astype(">f4").tobytes(), sample_bits=32, format_tag=3, byte_order=">"),
    "Cool Edit float": lambda: build_wav((SPEECH * 2**15).tobytes(), sample_bits=32, extension=b"\2\0\1\0"),
    "RF64": partial(mux_speech, "wav", "pcm_s16le", rf64="always"),
    "64-bit integers": partial(mux_speech, "wav", "pcm_s64le"),
    "Wave64": partial(mux_speech, "w64", "pcm_s16le"),
    "AIFF": partial(mux_speech, "aiff", "pcm_s16be"),
    "AU": partial(mux_speech, "au", "pcm_s16be"),
    "CAF": partial(mux_speech, "caf", "pcm_s16be"),
}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("raw_sample_rate", [None, 44100])
def test_variant_is_decoded_as_its_header_declares(variant, raw_sample_rate):
    samples, sample_rate = read_audio(io.BytesIO(VARIANTS[variant]()), raw_sample_rate)
    assert sample_rate == SAMPLE_RATE
    assert_is_speech(samples)


def test_spdif_bitstream_is_not_decoded_as_pcm():
    data = build_wav(mux_speech("spdif", "ac3", 48000), 48000, channel_count=2)
    samples, _ = read_audio(io.BytesIO(data), resample=SAMPLE_RATE)
    encoder_delay_samples = round(256 * SAMPLE_RATE / 48000)
    assert_is_speech(samples[encoder_delay_samples:])


@pytest.mark.parametrize(
    ("build_file", "expected_cause"),
    [
        (lambda: build_wav((SPEECH * 2**22).astype("<i4").tobytes(), sample_bits=24, frame_bytes=4), "ambiguous"),
        (lambda: build_wav(PCM, format_tag=0x1234), "unsupported encoding"),
        (lambda: build_wav(PCM, format_tag=0xFFFE, extension=b"\x16\0\x10\0\4\0\0\0\1" + bytes(15)), "unsupported"),
        (lambda: build_wav(PCM, sample_bits=64, byte_order=">"), "big-endian"),
        (lambda: build_wav(PCM) + encode_speech("adpcm", "going-up"), "joins a compressed WAV"),
        (lambda: build_wav(PCM) + encode_speech("flac", "going-up"), "another format"),
        (lambda: build_wav(PCM)[:9001] + build_wav(PCM), "is truncated"),
        (lambda: build_wav(PCM) + build_wav(PCM, sample_rate=1), "sample rate of 1 Hz"),
    ],
)
def test_unsupported_wav_is_refused(build_file, expected_cause):
    with pytest.raises(MediaError, match=expected_cause):
        read_audio(io.BytesIO(build_file()))
