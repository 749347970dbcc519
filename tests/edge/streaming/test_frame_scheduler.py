"""Frame timing relative to the speaker, on a fake clock."""

from functools import cache

import numpy as np
import pytest

from lipgate_edge.playback import Player
from lipgate_edge.streaming.frame_scheduler import TARGET_BUFFER_S, FrameScheduler
from lipgate_models.lipsync import LipSync
from tests.support.speech import load_speech

SAMPLE_RATE_HZ = 22050
SPEECH = load_speech("going-up", SAMPLE_RATE_HZ)
SPEECH_DURATION_S = len(SPEECH) / SAMPLE_RATE_HZ
SPEAKER_LATENCY_S = 0.06
POLL_INTERVAL_S = 0.005
POLLS_PER_BLOCK = 4
BLOCK_SAMPLES = 441


class SchedulerHarness:
    """A speaker that pulls 20 ms blocks, and a loop that polls every 5 ms. `slowdown` scales both periods."""

    def __init__(self, ahead_s=0.0, slowdown=1.0):
        self.now = 0.0
        self.player = Player(clock=lambda: self.now)
        self.scheduler = FrameScheduler(cache(LipSync), self.player, ahead_s)
        self.sent_frames = []
        self.output_blocks = []
        self.delays_s = []  # for each speech frame, the time of sending minus its `t`
        self._slowdown = slowdown
        self._poll_count = 0

    def push_samples(self, samples):
        self.scheduler.push_samples(samples, SAMPLE_RATE_HZ, self.now)

    def run_for(self, duration_s):
        for _ in range(round(duration_s / POLL_INTERVAL_S)):
            if self._poll_count % POLLS_PER_BLOCK == 0:
                self.output_blocks.append(self.player.pull_samples(BLOCK_SAMPLES, SAMPLE_RATE_HZ, SPEAKER_LATENCY_S))
            for timed_frame in self.scheduler.pop_due_frames(self.now):
                self.sent_frames.append(timed_frame)
                if timed_frame.is_speaking:
                    self.delays_s.append(self.now - timed_frame.frame.t)
            self._poll_count += 1
            self.now += POLL_INTERVAL_S * self._slowdown


def stream_speech(**options):
    harness = SchedulerHarness(**options)
    harness.push_samples(SPEECH)
    harness.scheduler.end_utterance()
    harness.run_for(SPEECH_DURATION_S + 0.2)
    return harness


def test_each_frame_is_sent_once_with_its_audio_and_a_rest_frame_follows():
    harness = stream_speech()
    lip_sync = LipSync(SAMPLE_RATE_HZ)
    expected_frames = lip_sync.push(SPEECH) + lip_sync.flush()
    *speech_frames, rest_frame = [frame for frame, _ in harness.sent_frames]
    assert [frame.t for frame in speech_frames] == [frame.t for frame in expected_frames]
    np.testing.assert_array_equal(
        [frame.motion for frame in speech_frames], [frame.motion for frame in expected_frames]
    )
    np.testing.assert_allclose(harness.delays_s, SPEAKER_LATENCY_S, atol=0.006)
    np.testing.assert_allclose(np.concatenate(harness.output_blocks)[: len(SPEECH)], SPEECH, atol=1e-3)
    assert not harness.sent_frames[-1].is_speaking
    assert rest_frame.t == SPEECH_DURATION_S
    assert not rest_frame.motion.any()
    assert harness.scheduler.is_idle


def test_frames_follow_the_speaker_clock():
    delays_s = stream_speech(slowdown=1.05).delays_s
    assert delays_s[-1] - delays_s[0] == pytest.approx(0.05 * SPEECH_DURATION_S, abs=0.015)


@pytest.mark.parametrize("ahead_s", [0.1, -0.2])
def test_frames_can_lead_or_lag_the_audio(ahead_s):
    np.testing.assert_allclose(stream_speech(ahead_s=ahead_s).delays_s[6:-12], SPEAKER_LATENCY_S - ahead_s, atol=0.006)


def test_input_may_stall_for_minutes_between_utterances():
    harness = SchedulerHarness()
    harness.push_samples(SPEECH[:SAMPLE_RATE_HZ])  # ends within a word
    harness.run_for(1.3)
    assert not harness.sent_frames[-1].is_speaking
    assert max(harness.delays_s) < SPEAKER_LATENCY_S + 0.06
    harness.now += 300
    harness.run_for(0.1)
    harness.push_samples(SPEECH[:SAMPLE_RATE_HZ])
    harness.run_for(1.3)
    assert [frame.t for frame, is_speaking in harness.sent_frames if not is_speaking] == [1, 2]
    assert [frame.t for frame, is_speaking in harness.sent_frames if is_speaking] == pytest.approx(np.arange(100) / 50)


@pytest.mark.parametrize("chunk_s", [0.02, 0.125, 0.5])
def test_real_time_source_forms_one_utterance(chunk_s):
    harness = SchedulerHarness()
    samples = load_speech("notice", SAMPLE_RATE_HZ)
    chunk_length = round(chunk_s * SAMPLE_RATE_HZ)
    for offset in range(0, 2 * SAMPLE_RATE_HZ, chunk_length):
        harness.push_samples(samples[offset : offset + chunk_length])
        harness.run_for(chunk_s)
    assert len(harness.sent_frames) > 80
    assert all(is_speaking for _, is_speaking in harness.sent_frames)


def test_full_buffer_applies_back_pressure():
    harness = SchedulerHarness()
    harness.push_samples(np.resize(SPEECH, round((TARGET_BUFFER_S + 0.2) * SAMPLE_RATE_HZ)))
    assert not harness.scheduler.needs_audio
    harness.run_for(0.4)
    assert harness.scheduler.needs_audio


def test_frames_are_due_immediately_without_a_player():
    scheduler = FrameScheduler(LipSync, None)
    scheduler.push_samples(SPEECH[:SAMPLE_RATE_HZ], SAMPLE_RATE_HZ, 0.0)
    assert scheduler.pop_due_frames(0.0)[-1].frame.t == pytest.approx(0.91, abs=0.011)
