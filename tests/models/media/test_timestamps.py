"""Audio is placed on its file's timeline."""

import io
import tracemalloc
from fractions import Fraction

import av
import numpy as np
import pytest

from lipgate_models.media import MediaError, open_audio, read_audio, video_frames
from tests.support.encoding import ShortReadPipe

SAMPLE_RATE = 48000
FPS = 10
FRAME_SAMPLES = 960
CODECS = {"mp4": "aac", "matroska": "aac", "webm": "libopus", "mpegts": "mp2", "nut": "pcm_s16le"}
TIMES = np.arange(SAMPLE_RATE) / SAMPLE_RATE
SEGMENT = (0.5 * np.cos(2 * np.pi * 440 * TIMES) * ((TIMES >= 0.4) & (TIMES < 0.6))).astype(np.float32)


def encode_segments(container_format, start_times_s, video_start_s=0, jitter_s=0.0):
    """Return a file with a one-second segment at each start time, which has a tone from 0.4 s to 0.6 s."""
    file = io.BytesIO()
    with av.open(file, "w", format=container_format) as container:
        audio_stream = container.add_stream(CODECS[container_format], SAMPLE_RATE, layout="mono")
        if video_start_s is not None:
            video_codec = {"webm": "libvpx", "mpegts": "mpeg2video"}.get(container_format, "mpeg4")
            video_stream = container.add_stream(video_codec, FPS, width=16, height=16)
            for index in range(FPS):
                video_frame = av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8), "rgb24")
                video_frame.pts = round(video_start_s * FPS) + index
                container.mux(video_stream.encode(video_frame))
            container.mux(video_stream.encode(None))
        for pts, samples in iterate_audio_frames(start_times_s, jitter_s):
            frame = av.AudioFrame.from_ndarray(samples[None], "fltp", "mono")
            frame.sample_rate = SAMPLE_RATE
            frame.time_base = Fraction(1, SAMPLE_RATE)
            frame.pts = pts
            container.mux(audio_stream.encode(frame))
        container.mux(audio_stream.encode(None))
    return file.getvalue()


def iterate_audio_frames(start_times_s, jitter_s):
    """Yield each frame's timestamp in samples, which always increases, and its samples."""
    pts = -1
    for start_s in start_times_s:
        for index, samples in enumerate(SEGMENT.reshape(-1, FRAME_SAMPLES)):
            pts = max(round((start_s + jitter_s * (index % 2)) * SAMPLE_RATE) + index * FRAME_SAMPLES, pts + 1)
            yield pts, samples


def find_onsets_s(stream):
    samples, sample_rate = read_audio(stream)
    loud_times_s = np.flatnonzero(np.abs(samples) > 0.25) / sample_rate
    return loud_times_s[np.diff(loud_times_s, prepend=-1) > 0.1].tolist()


@pytest.mark.parametrize("container_format", CODECS)
@pytest.mark.parametrize("stream_type", [io.BytesIO, ShortReadPipe])
def test_late_start_and_gap_are_silence(container_format, stream_type):
    data = encode_segments(container_format, [1, 4])
    assert find_onsets_s(stream_type(data)) == pytest.approx([1.4, 4.4], abs=0.025)
    assert next(video_frames(io.BytesIO(data)))[0] == pytest.approx(0, abs=0.001)


@pytest.mark.parametrize("container_format", ["mp4", "webm"])
def test_gap_in_a_file_without_video_is_silence(container_format):
    data = encode_segments(container_format, [0, 3], video_start_s=None)
    assert find_onsets_s(io.BytesIO(data)) == pytest.approx([0.4, 3.4], abs=0.025)


def test_time_zero_is_the_start_of_the_video_not_timestamp_zero():
    data = encode_segments("mpegts", [5001], video_start_s=5000)
    assert find_onsets_s(io.BytesIO(data)) == pytest.approx([1.4], abs=0.025)


def test_jitter_changes_no_sample():
    samples, _ = read_audio(io.BytesIO(encode_segments("nut", [0], jitter_s=0.015)))
    np.testing.assert_allclose(samples, SEGMENT, atol=1e-4)


@pytest.mark.parametrize(("video_start_s", "expected_onset_s"), [(0, 1.1), (None, 1.4)])
def test_overlap_is_dropped_only_to_follow_a_video(video_start_s, expected_onset_s):
    data = encode_segments("nut", [0, 0.7], video_start_s)
    assert find_onsets_s(io.BytesIO(data)) == pytest.approx([0.4, expected_onset_s], abs=0.04)


def test_concatenated_transport_streams_follow_each_other():
    data = encode_segments("mpegts", [0]) * 2
    assert find_onsets_s(io.BytesIO(data)) == pytest.approx([0.4, 1.4], abs=0.04)
    assert [time_s for time_s, _ in video_frames(io.BytesIO(data))] == pytest.approx(np.arange(20) / FPS, abs=0.02)


def test_long_gap_needs_little_memory():
    data = encode_segments("matroska", [0, 600])
    tracemalloc.start()
    try:
        with open_audio(io.BytesIO(data)) as reader:
            sample_count = sum(map(len, reader))
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert sample_count / SAMPLE_RATE == pytest.approx(601, abs=0.1)
    assert peak_bytes < 10**7


def test_gap_over_the_limit_is_refused():
    with pytest.raises(MediaError, match=r"gap of 7199 s .* limit is 3600 s"):
        read_audio(io.BytesIO(encode_segments("matroska", [0, 7200])))
