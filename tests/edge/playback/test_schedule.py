import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lipgate_edge.playback import PlaybackFinished, PlaybackSchedule, PlaybackStarted, Player, SpeechStream
from lipgate_edge.playback.schedule import MAX_BUFFERED_S, MAX_STREAMS
from lipgate_link.protocol.reasons import ReasonCode

SAMPLE_RATE_HZ = 16000
BLOCK_S = 0.02
CHUNK_SAMPLES = 320

# Outcome, reason and reason code.
PLAYED = ("played", "", "")
EXPIRED = ("refused", "expired in the queue", ReasonCode.QUEUE_EXPIRED)
SPEAKER_MISSING = ("cut", "the speaker is missing", ReasonCode.SPEAKER_MISSING)
SENDER_STALLED = ("cut", "the sender stalled", ReasonCode.SENDER_STALLED)


def make_tone(duration_s, frequency_hz=440, sample_rate=SAMPLE_RATE_HZ):
    indices = np.arange(round(duration_s * sample_rate))
    return (0.5 * np.sin(2 * np.pi * frequency_hz * indices / sample_rate)).astype(np.float32)


def make_constant(value, duration_s):
    return np.full(round(duration_s * SAMPLE_RATE_HZ), value, np.float32)


class ScheduleHarness:
    """A schedule and a speaker, on a fake clock."""

    def __init__(self, speaker_rate=SAMPLE_RATE_HZ, latency_s=0.06):
        self.schedule = PlaybackSchedule()
        self.speaker_rate = speaker_rate
        self.latency_s = latency_s
        self.now = 100.0
        self.output_blocks = []
        self.events = []

    @property
    def position(self):
        return self.schedule.get_position(self.now)

    @property
    def outcomes(self):
        finished = [event for event in self.events if isinstance(event, PlaybackFinished)]
        return [(event.speech.id, (event.outcome, event.reason, event.reason_code)) for event in finished]

    def run_for(self, duration_s, is_audible=True):
        """Pull blocks for `duration_s`, and return their samples."""
        block_length = round(self.speaker_rate * BLOCK_S)
        blocks = []
        for _ in range(round(duration_s / BLOCK_S)):
            blocks.append(
                self.schedule.pull_samples(block_length, self.speaker_rate, self.now, self.latency_s, is_audible)
            )
            self.now += BLOCK_S
            self.events += self.schedule.poll_events(self.now)
        self.output_blocks += blocks
        return np.concatenate(blocks)

    def play_recording(self, stream_id, samples, sample_rate=SAMPLE_RATE_HZ, **fields):
        self.schedule.play_recording(SpeechStream(stream_id, sample_rate, **fields), samples, self.now)

    def open_stream(self, stream_id, sample_rate=SAMPLE_RATE_HZ, **fields):
        self.schedule.open_stream(SpeechStream(stream_id, sample_rate, **fields), self.now)

    def add_samples(self, stream_id, samples, offset=None):
        self.schedule.add_samples(stream_id, samples, self.now, offset)


@pytest.fixture
def harness():
    return ScheduleHarness()


def test_recording_is_output_unchanged_and_finishes_after_the_speaker_drains():
    harness = ScheduleHarness(latency_s=0.2)
    harness.play_recording("a", make_tone(0.5))
    assert np.allclose(harness.run_for(0.6)[:8000], make_tone(0.5), atol=1e-6)
    assert [type(event) for event in harness.events] == [PlaybackStarted]
    harness.run_for(0.12)
    assert harness.outcomes == [("a", PLAYED)]
    assert harness.schedule.pending_streams == []


def test_streams_time_out_when_the_speaker_stops_pulling(harness):
    harness.play_recording("started", make_tone(1))
    harness.run_for(0.2)
    harness.play_recording("waiting", make_tone(1))
    for _ in range(60):
        harness.now += 0.1
        harness.events += harness.schedule.poll_events(harness.now)
    assert harness.outcomes == [("started", SPEAKER_MISSING), ("waiting", EXPIRED)]
    assert not harness.run_for(1).any()


def test_stream_with_zero_expiry_plays_on_an_idle_speaker(harness):
    harness.open_stream("a", expiry_s=0)
    for _ in range(20):
        harness.run_for(BLOCK_S)
        harness.add_samples("a", make_tone(BLOCK_S))
    harness.schedule.end_stream("a")
    harness.run_for(0.5)
    assert harness.outcomes == [("a", PLAYED)]


def test_position_is_extrapolated_beyond_the_pulled_audio():
    harness = ScheduleHarness(latency_s=0.02)
    harness.play_recording("a", make_tone(1))
    harness.run_for(0.2)
    assert harness.schedule.get_position(harness.now + 0.25).offset_s == pytest.approx(0.43)


@pytest.mark.parametrize(
    ("stream_rate", "speaker_rate"), [(16000, 48000), (22050, 44100), (22050, 48000), (96000, 48000)]
)
def test_audio_is_resampled_to_the_speaker_rate(stream_rate, speaker_rate):
    harness = ScheduleHarness(speaker_rate)
    harness.play_recording("a", make_tone(1, 3000, stream_rate), stream_rate)
    error = (harness.run_for(1) - make_tone(1, 3000, speaker_rate))[200:-200]
    assert np.abs(error).max() < 0.001


def test_downsampling_does_not_alias(harness):
    harness.play_recording("a", make_tone(1, 12000, 48000), 48000)
    assert np.abs(harness.run_for(1)[100:-100]).max() < 0.001


@given(st.permutations(range(20)), st.sets(st.integers(0, 19), max_size=8))
def test_lost_and_reordered_chunks_do_not_shift_the_audio(arrival_order, lost_indices):
    harness = ScheduleHarness()
    harness.open_stream("a")
    for index in arrival_order:
        if index not in lost_indices:
            harness.add_samples("a", np.full(CHUNK_SAMPLES, 1000 * (index + 1), np.int16), index * CHUNK_SAMPLES)
    harness.schedule.end_stream("a", 20 * CHUNK_SAMPLES)
    chunk_values = harness.run_for(0.4).reshape(20, CHUNK_SAMPLES)[:, CHUNK_SAMPLES // 2] * 32768
    assert np.rint(chunk_values).tolist() == [0 if index in lost_indices else 1000 * (index + 1) for index in range(20)]


def test_position_includes_the_speaker_latency():
    harness = ScheduleHarness(latency_s=0.1)
    harness.play_recording("a", make_tone(1))
    harness.run_for(0.08)
    assert harness.position is None
    harness.run_for(0.42)
    assert harness.position.offset_s == pytest.approx(0.4)
    harness.run_for(0.62)
    assert harness.position is None


def test_live_stream_starts_with_low_latency_and_tolerates_jitter(harness):
    harness.open_stream("a")
    for index in range(100):
        if index < 10 or index % 4 == 3:  # after the first ten, chunks arrive in bursts of four
            played_s = sum(np.count_nonzero(block) for block in harness.output_blocks) / SAMPLE_RATE_HZ
            undelivered_s = (index + 1) * BLOCK_S - played_s - harness.schedule.get_buffered_seconds("a")
            harness.add_samples("a", make_constant(0.5, undelivered_s))
        harness.run_for(BLOCK_S)
    output = np.concatenate(harness.output_blocks)
    start_index = np.flatnonzero(output)[0]
    assert start_index / SAMPLE_RATE_HZ + harness.latency_s <= 0.16
    assert output[start_index + 20 :].min() > 0.49


def test_underrun_pauses_audio_and_position_without_losing_samples(harness):
    harness.open_stream("a")
    harness.add_samples("a", make_constant(0.25, 0.3))
    harness.run_for(1)
    assert harness.position is None
    harness.add_samples("a", make_constant(0.5, 0.3))
    harness.schedule.end_stream("a")
    harness.run_for(0.16)
    assert harness.position.offset_s == pytest.approx(0.4, abs=0.001)
    harness.run_for(1)
    assert np.concatenate(harness.output_blocks).sum() / SAMPLE_RATE_HZ == pytest.approx(0.225, abs=0.001)
    assert harness.outcomes == [("a", PLAYED)]


def test_slow_sender_clock_causes_no_underrun():
    harness = ScheduleHarness(8000)
    harness.open_stream("a", 8000)
    sent_count = 0
    for index in range(1, 9000):  # 900 ppm is 160 ms after three minutes, which exceeds the jitter buffer
        due_count = int(index * 160 * (1 - 900e-6))
        harness.add_samples("a", np.full(due_count - sent_count, 0.5, np.float32))
        sent_count = due_count
        harness.run_for(BLOCK_S)
    assert np.concatenate(harness.output_blocks[10:]).min() > 0.49


def test_queue_is_ordered_by_priority_then_by_arrival(harness):
    harness.play_recording("first", make_tone(0.2))
    harness.run_for(BLOCK_S)
    for stream_id, priority in [("low", 0), ("high 1", 1), ("high 2", 1)]:
        harness.play_recording(stream_id, make_tone(0.2), priority=priority)
    harness.run_for(1)
    assert harness.outcomes == [(stream_id, PLAYED) for stream_id in ["first", "high 1", "high 2", "low"]]


def test_urgent_stream_interrupts_only_a_lower_priority(harness):
    harness.play_recording("normal", make_constant(0.1, 3))
    harness.run_for(0.2)
    harness.play_recording("urgent 1", make_constant(0.5, 0.4), priority=2, is_urgent=True)
    assert harness.run_for(0.2)[20:].min() > 0.49
    harness.play_recording("urgent 2", make_constant(0.7, 0.2), priority=2, is_urgent=True)
    harness.run_for(1)
    assert harness.outcomes == [
        ("normal", ("cut", "interrupted by urgent speech", ReasonCode.INTERRUPTED)),
        ("urgent 1", PLAYED),
        ("urgent 2", PLAYED),
    ]


def test_expired_stream_is_never_output(harness):
    harness.play_recording("long", make_constant(0.1, 6))
    harness.play_recording("default expiry", make_constant(0.9, 1))
    harness.play_recording("long expiry", make_constant(0.2, 0.2), expiry_s=10)
    assert harness.run_for(8).max() < 0.3
    assert harness.outcomes == [("default expiry", EXPIRED), ("long", PLAYED), ("long expiry", PLAYED)]


def test_cut_discards_buffered_audio_and_later_chunks(harness):
    harness.open_stream("a")
    harness.add_samples("a", make_tone(3))
    harness.run_for(0.5)
    harness.schedule.cut_stream("a", "n01 is quarantined", ReasonCode.QUARANTINED)
    harness.add_samples("a", make_tone(1))
    assert not harness.run_for(0.08).any()
    assert harness.position is None
    assert not harness.run_for(1).any()
    assert harness.outcomes == [("a", ("cut", "n01 is quarantined", ReasonCode.QUARANTINED))]


def test_stream_without_audio_does_not_block_the_queue_and_times_out(harness):
    harness.open_stream("empty", priority=2, is_urgent=True)
    harness.play_recording("b", make_tone(0.2))
    harness.run_for(31)
    assert harness.outcomes == [("b", PLAYED), ("empty", SENDER_STALLED)]


def test_stalled_stream_is_cut_when_another_is_waiting(harness):
    harness.open_stream("stalled")
    harness.add_samples("stalled", make_tone(0.3))
    harness.run_for(3)
    harness.play_recording("b", make_tone(0.2))
    harness.run_for(3)
    assert harness.outcomes == [("stalled", SENDER_STALLED), ("b", PLAYED)]


def test_buffer_and_queue_are_bounded(harness):
    harness.open_stream("oversized")
    harness.add_samples("oversized", make_tone(BLOCK_S), offset=2**40)
    for index in range(MAX_STREAMS):
        harness.play_recording(index, make_tone(1))
    harness.play_recording("high", make_tone(1), priority=1)
    harness.run_for(BLOCK_S)
    overflow_reason = f"over {MAX_BUFFERED_S:.0f} s of it were waiting to be played"
    assert harness.outcomes == [
        ("oversized", ("cut", overflow_reason, ReasonCode.BUFFER_OVERFLOW)),
        (MAX_STREAMS - 1, ("refused", "the queue is full", ReasonCode.QUEUE_FULL)),
    ]


def test_inaudible_stream_advances_but_finishes_as_cut(harness):
    harness.play_recording("a", make_tone(0.5))
    harness.run_for(0.3, is_audible=False)
    assert harness.position.speech.id == "a"
    harness.run_for(0.5)
    assert harness.outcomes == [("a", SPEAKER_MISSING)]


def test_empty_recording_finishes_as_played(harness):
    harness.play_recording("a", make_tone(0))
    harness.run_for(0.1)
    assert harness.outcomes == [("a", PLAYED)]


def test_player_clips_invalid_samples_and_applies_the_volume():
    player = Player(volume=0.5, clock=lambda: 0.0)
    player.play_recording(SpeechStream("a", SAMPLE_RATE_HZ), np.array([0.5, 7.0, np.nan, -np.inf], np.float32))
    assert np.allclose(player.pull_samples(4, SAMPLE_RATE_HZ), [0.25, 0.5, 0, -0.5], atol=1e-6)
