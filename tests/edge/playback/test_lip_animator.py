"""Lip motion follows the speaker's clock, despite drift, packet loss and gaps in rendering."""

import numpy as np
import pytest

from lipgate_edge.playback import Player, SpeechStream
from lipgate_edge.playback.lip_animator import LipAnimator
from lipgate_models.lipsync import FPS, LipSync
from lipgate_models.rig import Channel
from tests.support.speech import load_speech


def compute_offline_gap(samples, sample_rate, times):
    lip_sync = LipSync(sample_rate)
    gap = np.concatenate([lip_sync.push_motion(samples), lip_sync.flush_motion()])[:, Channel.GAP]
    return np.interp(times, np.arange(len(gap)) / FPS, gap)


def simulate_live_stream(animator, samples, sample_rate, lost_chunks=(), speaker_speed=1.0, unrendered_span_s=(0, 0)):
    """Stream 20 ms chunks in real time. Return the playback offsets and the lip gaps of frames at 25 fps."""
    now = 0.0
    chunk_length = sample_rate // 50
    frames = []
    player = Player(clock=lambda: now)
    player.open_stream(SpeechStream("a", sample_rate))
    for index in range(len(samples) // chunk_length + 30):
        offset = index * chunk_length
        if offset >= len(samples):
            player.end_stream("a", len(samples))
        elif index not in lost_chunks:
            player.add_samples("a", samples[offset : offset + chunk_length], offset)
        player.pull_samples(960, 48000, latency_s=0.06)
        now += 0.02 / speaker_speed
        position = player.get_position()
        if index % 2 and position and not unrendered_span_s[0] <= position.offset_s < unrendered_span_s[1]:
            frames.append((position.offset_s, animator.get_motion(position)[Channel.GAP]))
    return np.transpose(frames)


def test_live_motion_matches_offline_motion_for_consecutive_streams():
    animator = LipAnimator()
    for name, sample_rate in [("going-up", 16000), ("going-down", 16000), ("going-up", 22050)]:
        samples = load_speech(name, sample_rate)
        times, gap = simulate_live_stream(animator, samples, sample_rate, speaker_speed=1.0002)
        is_before_end = times < len(samples) / sample_rate - 0.05
        assert gap.max() > 0.2
        assert np.abs(gap - compute_offline_gap(samples, sample_rate, times))[is_before_end].max() < 0.02


@pytest.mark.parametrize(
    "fault", [{"lost_chunks": range(20, 26)}, {"unrendered_span_s": (0.3, 1.5)}], ids=["packet loss", "no rendering"]
)
def test_motion_is_synchronised_after_a_fault(fault):
    samples = load_speech("third-floor")
    times, gap = simulate_live_stream(LipAnimator(), samples, 16000, **fault)
    is_after_fault = times > 1.6
    errors_by_lag = {
        lag_s: np.abs(gap - compute_offline_gap(samples, 16000, times + lag_s))[is_after_fault].mean()
        for lag_s in (-0.02, 0, 0.02)
    }
    assert min(errors_by_lag, key=errors_by_lag.get) == 0


def test_mouth_is_at_rest_without_playback_and_during_silence():
    animator = LipAnimator()
    assert not animator.get_motion(None).any()
    _, gap = simulate_live_stream(animator, np.zeros(16000, np.float32), 16000)
    assert gap.max() < 0.02
