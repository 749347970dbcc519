"""Audio input from files and pipes."""

import io
import os
import struct
import subprocess
import sys
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lipgate_models.media import MediaError, open_audio, read_audio
from tests.support.encoding import ENCODINGS, ShortReadPipe, encode_speech
from tests.support.speech import encode_pcm, encode_wav, load_speech

RECORDING = "going-up"
SAMPLE_RATE = 16000
REFERENCE = load_speech(RECORDING, SAMPLE_RATE)
REFERENCE_WAV = encode_wav(REFERENCE)
WAV_HEADER_BYTES = 44


def read_samples(stream, **options):
    samples, _ = read_audio(stream, **options)
    return samples


def correlate_with_reference(samples):
    sample_count = min(len(samples), len(REFERENCE))
    return np.corrcoef(samples[:sample_count], REFERENCE[:sample_count])[0, 1]


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("stream_type", [io.BytesIO, ShortReadPipe])
def test_every_encoding_decodes_to_the_reference_without_delay(encoding, stream_type):
    samples, sample_rate = read_audio(stream_type(encode_speech(encoding, RECORDING)), resample=SAMPLE_RATE)
    assert sample_rate == SAMPLE_RATE
    assert samples.dtype == np.float32
    assert abs(len(samples) - len(REFERENCE)) < 0.07 * sample_rate
    assert correlate_with_reference(samples) > 0.95
    assert samples.std() == pytest.approx(REFERENCE.std(), rel=0.1)


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_truncated_file_is_rejected(encoding):
    data = encode_speech(encoding, RECORDING)
    with pytest.raises(MediaError, match="is truncated"):
        read_audio(io.BytesIO(data[: len(data) * 2 // 3]))


def test_truncated_wav_in_a_pipe_is_rejected_at_its_end():
    with pytest.raises(MediaError, match=r"is truncated: it contains 1\.00 s"):
        read_audio(ShortReadPipe(REFERENCE_WAV[: WAV_HEADER_BYTES + 2 * SAMPLE_RATE]))


@pytest.mark.parametrize("placeholder_length", [0, 0x7FFFF000, 0x7FFFFFFF, 0xFFFFFFFF])
@pytest.mark.parametrize("stream_type", [io.BytesIO, ShortReadPipe])
def test_wav_without_a_length_is_read_to_end_of_file(placeholder_length, stream_type):
    data = bytearray(REFERENCE_WAV)
    for length_offset in (4, 40):
        struct.pack_into("<I", data, length_offset, placeholder_length)
    assert encode_pcm(read_samples(stream_type(bytes(data)))) == encode_pcm(REFERENCE)


@pytest.mark.parametrize("stream_type", [io.BytesIO, ShortReadPipe])
def test_wrong_wav_length_loses_no_samples(stream_type):
    declares_first_block = encode_wav(REFERENCE[:1000]) + encode_pcm(REFERENCE[1000:])
    counts_header = encode_wav(np.pad(REFERENCE, (0, WAV_HEADER_BYTES // 2)))[:-WAV_HEADER_BYTES]
    concatenated = b"".join(map(encode_wav, np.array_split(REFERENCE, 1500)))
    for data in (declares_first_block, counts_header, concatenated):
        assert encode_pcm(read_samples(stream_type(data))) == encode_pcm(REFERENCE)


def test_truncation_is_detected_in_webm_without_a_length():
    data = encode_speech("webm", RECORDING, container_options={"live": "1"})
    assert correlate_with_reference(read_samples(io.BytesIO(data), resample=SAMPLE_RATE)) > 0.95
    with pytest.raises(MediaError, match="is truncated"):
        read_audio(io.BytesIO(data[:-1000]))


def test_wav_metadata_is_not_decoded_as_audio():
    list_chunk = b"LIST\x05\0\0\0INFOx\0"
    with_list_chunks = REFERENCE_WAV[:36] + list_chunk + REFERENCE_WAV[36:] + list_chunk
    with_id3v1_tag = REFERENCE_WAV + b"TAG" + bytes(125)
    with_cue_chunk = b"RIFF" + struct.pack("<I", len(REFERENCE_WAV) + 4) + REFERENCE_WAV[8:] + b"cue \x04" + bytes(7)
    for data in (with_list_chunks, with_id3v1_tag, with_cue_chunk):
        assert encode_pcm(read_samples(io.BytesIO(data))) == encode_pcm(REFERENCE)


@given(st.integers(1, 50))
def test_raw_pcm_reads_may_end_inside_a_sample(max_read_bytes):
    data = encode_pcm(REFERENCE[8000:8200])
    assert encode_pcm(read_samples(ShortReadPipe(data, max_read_bytes), rate=22050)) == data


@pytest.mark.parametrize(("file_rate", "expected_rate"), [(6000, 8000), (96000, 96000), (192000, 96000)])
def test_sample_rate_is_clamped_to_the_supported_range(file_rate, expected_rate):
    samples, sample_rate = read_audio(io.BytesIO(encode_wav(load_speech(RECORDING, file_rate), file_rate)))
    assert sample_rate == expected_rate
    assert len(samples) / sample_rate == pytest.approx(len(REFERENCE) / SAMPLE_RATE, abs=0.001)


def test_concatenated_mp3_files_may_differ_in_sample_rate():
    files = [encode_speech("mp3", RECORDING, file_rate, {"write_xing": "0"}) for file_rate in (44100, 22050)]
    samples, sample_rate = read_audio(io.BytesIO(b"".join(files)))
    assert len(samples) / sample_rate == pytest.approx(2 * len(REFERENCE) / SAMPLE_RATE, abs=0.25)


@pytest.mark.parametrize(
    ("data", "expected_cause"),
    [
        pytest.param(b"", "is empty", id="empty"),
        pytest.param(encode_wav(np.zeros(0)), "contains no audio", id="header only"),
        pytest.param(REFERENCE_WAV[:30], "truncated inside its WAV header", id="partial header"),
        pytest.param(REFERENCE_WAV[:24] + bytes(4) + REFERENCE_WAV[28:], "0 Hz", id="zero rate"),
        pytest.param(b"<html>Not found</html>\n" * 9, "not audio or video in a known format", id="text"),
    ],
)
def test_error_names_the_file_and_the_cause(tmp_path, data, expected_cause):
    (tmp_path / "bad.wav").write_bytes(data)
    with pytest.raises(MediaError, match=rf"bad\.wav .*{expected_cause}"):
        read_audio(tmp_path / "bad.wav")


@given(st.sampled_from(["wav16", "flac", "mp3", "ogg", "m4a", "webm"]), st.integers(0, 200), st.binary(max_size=4))
def test_damaged_header_is_decoded_or_raises_media_error(encoding, offset, replacement):
    data = bytearray(encode_speech(encoding, RECORDING))
    data[offset : offset + len(replacement)] = replacement
    try:
        assert len(read_samples(io.BytesIO(data)))
    except MediaError as error:
        assert str(error).startswith("the audio ")


def test_tag_that_is_not_utf8_is_ignored():
    frame = b"TIT2" + struct.pack(">IH", 5, 0) + b"\x03caf\xe9"
    id3_tag = b"ID3\4\0\0\0\0\0" + bytes([len(frame)]) + frame
    samples = read_samples(io.BytesIO(id3_tag + encode_speech("mp3", RECORDING)), resample=SAMPLE_RATE)
    assert correlate_with_reference(samples) > 0.95


def test_playlist_cannot_open_another_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "private.wav").write_bytes(REFERENCE_WAV)
    (tmp_path / "upload.mp3").write_text("ffconcat version 1.0\nfile private.wav\n")
    with pytest.raises(MediaError):
        read_audio("upload.mp3")


def test_max_duration_is_enforced():
    with pytest.raises(MediaError, match="longer than 1 s"):
        read_audio(io.BytesIO(REFERENCE_WAV), max_duration_s=1)


def test_pipe_yields_samples_before_it_is_closed():
    read_fd, write_fd = os.pipe()
    os.write(write_fd, encode_pcm(REFERENCE[:320]))
    watchdog = threading.Timer(30, os.close, [write_fd])
    watchdog.start()
    with open(read_fd, "rb") as pipe, open_audio(pipe, SAMPLE_RATE) as reader:
        assert len(next(iter(reader))) > 0
        assert watchdog.is_alive()
    watchdog.cancel()
    os.close(write_fd)


def test_without_pyav_wav_is_read_and_flac_names_the_dependency(tmp_path):
    (tmp_path / "a.wav").write_bytes(encode_speech("mu-law", RECORDING))
    (tmp_path / "a.flac").write_bytes(encode_speech("flac", RECORDING))
    script = (
        "import sys; sys.modules['av'] = None; from lipgate_models.media import read_audio;"
        "print(read_audio('a.wav')[1]); read_audio('a.flac')"
    )
    process = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert process.stdout == "8000\n"
    assert "reading a.flac needs PyAV" in process.stderr


def test_missing_pyav_is_installed_with_uv_in_an_environment_without_pip(monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    monkeypatch.setitem(sys.modules, "pip", None)
    monkeypatch.setattr(sys, "executable", "/opt/my tools/python")
    with pytest.raises(OSError, match="run `uv pip install --python '/opt/my tools/python' av`"):
        read_audio(io.BytesIO(b"fLaC" + bytes(64)))
