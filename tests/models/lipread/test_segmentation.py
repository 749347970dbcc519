import numpy as np
import pytest

from lipgate_models.lipread import MouthFrame, WordSegmenter
from lipgate_models.lipread.mouth_crops import FPS


@pytest.mark.parametrize(
    ("rest_s", "motion_s", "dropout_s", "expected_count"),
    [
        pytest.param(1, 0.5, 0, 1, id="word"),
        pytest.param(1, 0, 0, 0, id="no motion"),
        pytest.param(1, 5, 0, 0, id="motion too long"),
        pytest.param(0, 0.5, 0, 0, id="no preceding rest"),
        pytest.param(1, 2, 1, 0, id="face lost during motion"),
    ],
)
def test_word_is_short_fully_observed_motion_between_rests(rest_s, motion_s, dropout_s, expected_count):
    times = np.arange(0, rest_s + motion_s + 2, 1 / FPS)
    times = times[np.abs(times - rest_s - motion_s / 2) >= dropout_s / 2]
    gaps = 0.15 * np.sin(2 * np.pi * (times - rest_s).clip(0, motion_s)) ** 2
    rows = np.arange(-16, 16)[:, None]
    noise = np.random.default_rng(0).normal(0, 3, (len(times), 32, 32))
    images = 150 - 100 * np.exp(-((rows / (1 + 30 * gaps[:, None, None])) ** 2)) + noise

    segmenter = WordSegmenter()
    clips = [clip for frame in map(MouthFrame, times, images, strict=True) if (clip := segmenter.push_frame(frame))]

    assert len(clips) == expected_count
    for clip in clips:
        assert rest_s - 0.5 < clip.start_time < rest_s
        assert motion_s < len(clip) / FPS < motion_s + 1
