"""The contract of `LipSync`, with the shipped weights."""

import gc
import tracemalloc

import numpy as np
import pytest
import soxr
from hypothesis import given, settings
from hypothesis import strategies as st

from lipgate import LipSync
from lipgate_errors import LipgateError
from lipgate_models.lipsync import ENGINES, FPS, LOOKAHEAD_S
from lipgate_models.lipsync.engine import DEFAULT_MODEL_PATH
from lipgate_models.rig import MIN_MOTION, Channel
from tests.support.speech import encode_pcm, load_speech

for_each_engine = pytest.mark.parametrize("engine", ENGINES)


def compute_motion(samples, sample_rate=16000, **options):
    sync = LipSync(sample_rate, **options)
    return np.concatenate([sync.push_motion(samples), sync.flush_motion()])


def compute_gap(samples, sample_rate=16000, **options):
    return compute_motion(samples, sample_rate, **options)[:, Channel.GAP]


def correlate(first, second):
    count = min(len(first), len(second))
    return np.corrcoef(first[:count], second[:count])[0, 1]


def make_time_axis(duration_s):
    return np.arange(duration_s * 16000) / 16000


@for_each_engine
def test_motion_is_within_rig_range(engine):
    motion = compute_motion(load_speech("notice"), engine=engine)
    assert np.percentile(motion[:, Channel.GAP], 90) > 0.45
    assert motion[:, Channel.WIDTH].std() > 0.08
    assert motion[:, Channel.BROW].std() > 0.02
    assert (motion >= MIN_MOTION).all() and (motion <= 1 + 1e-6).all()


def test_frame_exposes_all_views():
    frames = LipSync().push(load_speech())
    widest = max(frames, key=lambda frame: frame.jaw)
    assert [frame.t for frame in frames] == [index / FPS for index in range(len(frames))]
    assert widest.landmarks.shape == (68, 2)
    assert widest.landmarks[66, 1] - widest.landmarks[62, 1] > 0.1
    assert widest.visemes["aa"] + widest.visemes["E"] > 0.5 and sum(widest.visemes.values()) == pytest.approx(1)
    assert widest.blendshapes["jawOpen"] > 0.3 and len(widest.blendshapes) == 52
    assert widest.faps["open_jaw"] > 300


def test_lips_close_on_bilabials_only():
    def count_closures(recording):
        is_closed = [
            max(frame.visemes, key=frame.visemes.get) == "PP" for frame in LipSync().push(load_speech(recording))
        ]
        return np.sum(np.diff(is_closed, prepend=0) == 1)

    assert 3 <= count_closures("third-floor") <= 7  # "Meeting rooMs, Print shoP and liBrary"
    assert count_closures("going-down") <= 1  # "Doors closing. Going down."


@for_each_engine
@pytest.mark.parametrize("sample_rate", [8000, 11025, 16000, 22050, 44100])
@settings(max_examples=5)
@given(split_indices=st.lists(st.integers(0, 12000), max_size=40))
def test_frames_are_independent_of_chunking(engine, sample_rate, split_indices):
    samples = load_speech("going-up", sample_rate)[:sample_rate]
    sync = LipSync(sample_rate, engine=engine)
    frames = [frame for chunk in np.split(samples, sorted(split_indices)) for frame in sync.push(chunk)] + sync.flush()
    assert len(frames) == FPS
    np.testing.assert_array_equal(
        [frame.motion for frame in frames], compute_motion(samples, sample_rate, engine=engine)
    )


@pytest.mark.parametrize("sample_rate", [8000, 11025, 16000, 22050, 48000, 96000, 12347])
def test_latency_is_80_ms_at_any_sample_rate(sample_rate):
    sync = LipSync(sample_rate)
    pushed_count = 0
    for index in range(20):
        required_count = int(sample_rate * round((index / FPS + LOOKAHEAD_S) * 1000) // 1000)
        assert not sync.push(np.zeros(required_count - 1 - pushed_count, np.int16))
        assert [frame.t for frame in sync.push(np.zeros(1, np.int16))] == [index / FPS]
        pushed_count = required_count
    assert LOOKAHEAD_S == 0.08


@pytest.mark.parametrize(
    ("sample_rate", "min_correlation"), [(8000, 0.9), (22050, 0.99), (44100, 0.99), (96000, 0.99), (12347, 0.95)]
)
def test_motion_is_independent_of_sample_rate(sample_rate, min_correlation):
    assert (
        correlate(
            compute_gap(soxr.resample(load_speech(), 16000, sample_rate), sample_rate), compute_gap(load_speech())
        )
        > min_correlation
    )


@for_each_engine
def test_motion_is_independent_of_gain(engine):
    loud = compute_gap(load_speech("notice"), engine=engine)
    quiet = compute_gap(encode_pcm(load_speech("notice") * 0.056), engine=engine)
    assert correlate(loud, quiet) > 0.98
    assert quiet.mean() == pytest.approx(loud.mean(), rel=0.03)


@pytest.mark.parametrize("onset_s", [0, 1.5], ids=["before it", "in mid-sentence"])
def test_level_recovers_from_transient_40_db_above_speech(onset_s):
    quiet = load_speech("notice")[:80000] * np.float32(0.01)
    start = int(onset_s * 16000)
    with_transient = quiet.copy()
    scored_frames = slice(int((onset_s + 0.8) * FPS), int((onset_s + 2.8) * FPS))
    with_transient[start:] += (np.random.default_rng(0).normal(0, 0.5, 80000) * np.exp(-25 * make_time_axis(5)))[
        : 80000 - start
    ]
    assert correlate(compute_gap(with_transient)[scored_frames], compute_gap(quiet)[scored_frames]) > 0.9


NON_SPEECH_SIGNALS = {
    "silence": np.zeros(64000),
    "dither": np.random.default_rng(0).integers(-1, 2, 64000) / 32768,
    "hiss": np.random.default_rng(0).normal(0, 0.1, 64000),
    "hum": sum(np.sin(2 * np.pi * 50 * harmonic * make_time_axis(4)) / harmonic for harmonic in range(1, 9)) / 9,
    "chime": np.exp(-3 * (make_time_axis(4) % 1))
    * np.sin(2 * np.pi * np.where(make_time_axis(4) % 2 < 1, 659, 523) * make_time_axis(4)),
    "chords": sum(
        np.exp(-4 * (make_time_axis(4) % 0.5))
        * np.sin(2 * np.pi * harmonic * frequency_hz * (1 + make_time_axis(4) // 1 / 8) * make_time_axis(4))
        / harmonic
        for frequency_hz in (196, 247, 294)
        for harmonic in range(1, 7)
    )
    / 9,
}


@pytest.mark.parametrize("name", NON_SPEECH_SIGNALS)
def test_non_speech_gives_rest_pose(name):
    first, *rest = compute_motion(NON_SPEECH_SIGNALS[name])
    assert first[Channel.GAP] < 0.1  # the first 80 ms of an onset can resemble speech
    assert not np.any(rest)


@for_each_engine
def test_silence_gives_rest_pose_from_first_frame(engine):
    assert not compute_motion(np.zeros(8000), engine=engine).any()


@for_each_engine
def test_motion_returns_to_rest_after_speech(engine):
    assert not compute_motion(np.pad(load_speech(), (0, 16000)), engine=engine)[-20:].any()


def test_motion_does_not_jitter():
    spectrum = np.abs(np.fft.rfft(compute_gap(load_speech("notice"))))[1:] ** 2
    assert spectrum[len(spectrum) * 3 // 5 :].sum() < 0.01 * spectrum.sum()  # above 15 Hz


def test_long_stream_has_no_drift_or_memory_growth():
    recording = load_speech("notice", 22050)[: 19 * 22050]
    sync = LipSync(22050)
    sync.push(recording)
    early = sync.push_motion(recording)
    for _ in range(12):
        sync.push(recording)
    tracemalloc.start()
    late = sync.push_motion(recording)
    gc.collect()
    retained_bytes = tracemalloc.get_traced_memory()[0] - late.nbytes
    tracemalloc.stop()
    assert retained_bytes < 20_000
    assert np.abs(late - early).mean() < 0.005
    assert sync.flush()[-1].t == pytest.approx(15 * 19 - 1 / FPS)


@for_each_engine
@pytest.mark.parametrize("end_stream", [LipSync.reset, LipSync.flush])
def test_reset_and_flush_restore_initial_state(engine, end_stream):
    sync = LipSync(engine=engine)
    first = sync.push_motion(load_speech()[:20001])
    end_stream(sync)
    np.testing.assert_array_equal(sync.push_motion(load_speech()[:20001]), first)


def test_sample_formats_give_identical_frames():
    samples_int16 = np.frombuffer(encode_pcm(load_speech()), np.int16)
    for representation in (
        samples_int16.tobytes(),
        samples_int16 / 32768,
        samples_int16[:, None],
        np.repeat(samples_int16 / np.float32(32768), 2)[::2],
    ):
        np.testing.assert_array_equal(compute_motion(representation), compute_motion(samples_int16))


def test_pcm_chunk_may_end_inside_a_sample():
    pcm = encode_pcm(load_speech())
    sync = LipSync()
    frames = [frame for offset in range(0, len(pcm), 1001) for frame in sync.push(pcm[offset : offset + 1001])]
    np.testing.assert_array_equal([frame.motion for frame in frames], LipSync().push_motion(pcm))
    sync.push(b"1")
    with pytest.raises(ValueError, match="inside a 16-bit sample"):
        sync.push(np.zeros(9))
    sync.flush()
    np.testing.assert_array_equal(sync.push_motion(pcm), LipSync().push_motion(pcm))


def test_input_buffer_can_be_reused():
    samples = load_speech()[:20000]
    sync = LipSync()
    buffer = np.empty(500, np.float32)
    frames = []
    for buffer[:] in samples.reshape(-1, 500):
        frames += sync.push(buffer)
    np.testing.assert_array_equal([frame.motion for frame in frames], LipSync().push_motion(samples))


@for_each_engine
def test_onnx_runtime_matches_litert(engine):
    difference = np.abs(
        compute_motion(load_speech(), engine=engine, runtime="onnx") - compute_motion(load_speech(), engine=engine)
    )
    assert difference.mean() < 0.004


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        (np.zeros((9, 2)), "mono"),
        (np.zeros(9, np.int32), "int16"),
        ([np.nan], "NaN"),
        ([np.inf], "NaN"),
        ([[[0.0]]], "mono"),
    ],
)
def test_invalid_samples_are_rejected_without_changing_state(samples, message):
    sync = LipSync()
    with pytest.raises(ValueError, match=message):
        sync.push(samples)
    np.testing.assert_array_equal(sync.push_motion(load_speech()), LipSync().push_motion(load_speech()))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sample_rate": 16}, "8000 to 96000"),
        ({"engine": "magic"}, "network or patterns"),
        ({"runtime": "magic"}, "litert or onnx"),
        ({"model": "nowhere.v2"}, "no model at nowhere.v2.tflite"),
        ({"model": DEFAULT_MODEL_PATH, "engine": "patterns"}, "not a pattern model: choose the engine"),
        ({"model": "."}, "is a directory"),
    ],
)
def test_invalid_option_error_names_the_cause(options, message):
    with pytest.raises(LipgateError, match=message):
        LipSync(**options)


@pytest.mark.parametrize(("runtime", "suffix"), [("litert", ".tflite"), ("onnx", ".onnx")])
def test_corrupt_model_error_names_the_file(tmp_path, runtime, suffix):
    (tmp_path / f"cut{suffix}").write_bytes(DEFAULT_MODEL_PATH.with_suffix(suffix).read_bytes()[:5000])
    with pytest.raises(ValueError, match=f"cut{suffix} is not"):
        LipSync(model=tmp_path / "cut", runtime=runtime)
    (tmp_path / f"cut{suffix}").write_bytes(b"")
    with pytest.raises(ValueError, match=f"cut{suffix} is empty"):
        LipSync(model=tmp_path / "cut", runtime=runtime)
