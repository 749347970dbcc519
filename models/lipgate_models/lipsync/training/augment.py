"""Makes training scenes: speech of any voice, pace, room and microphone, or no speech at all."""

from functools import cache

import numpy as np
from scipy.signal import fftconvolve

from lipgate_models.array_types import FloatArray
from lipgate_models.dsp import spectra
from lipgate_models.dsp.spectra import HOP_SAMPLES, SAMPLE_RATE
from lipgate_models.lipsync.training.clips import UNLABELLED, Label, LabelledClip
from lipgate_models.lipsync.training.network import MEL_BAND_COUNT, WINDOW_SAMPLES

_get_filterbank = cache(spectra.build_mel_filterbank)


class ClipSampler:
    """Draws clips: first a corpus by its share, then a clip in it."""

    def __init__(self, corpora: dict[str, list[LabelledClip]], fractions: dict[str, float]) -> None:
        self._corpora = [corpora[name] for name in fractions]
        self._fractions = np.array(list(fractions.values())) / sum(fractions.values())
        self._lengths = [np.cumsum([len(clip.labels) for clip in clips]) for clips in self._corpora]

    def draw_clip(self, rng: np.random.Generator) -> LabelledClip:
        corpus = int(rng.choice(len(self._fractions), p=self._fractions))
        lengths = self._lengths[corpus]
        return self._corpora[corpus][int(np.searchsorted(lengths, rng.integers(lengths[-1]), "right"))]


class SceneGenerator:
    def __init__(self, speech: ClipSampler, noise: ClipSampler, seed: int, window: int = WINDOW_SAMPLES) -> None:
        self._speech, self._noise = speech, noise
        self._rng = np.random.default_rng(seed)
        self._window, self._frequencies_hz = window, spectra.get_bin_frequencies(window)
        self._white = self._rng.standard_normal(30 * SAMPLE_RATE, np.float32)

    def make_batch(self, size: int, steps: int) -> tuple[FloatArray, FloatArray]:
        """Mel power (steps, size, 2 * BANDS), and labels (size, 2 * steps, Label) whose row 0 is the start."""
        powers, labels = zip(*(self.make_scene(2 * steps) for _ in range(size)), strict=True)
        return np.stack([self._compute_mel(power).reshape(steps, -1) for power in powers], 1), np.stack(labels)

    def make_scene(self, rows: int) -> tuple[FloatArray, FloatArray]:
        """Power spectra and labels, every 10 ms."""
        pace = self._draw_log_uniform(0.78, 1.3)
        length = int(rows * pace) + 3
        if self._draw_bool(0.14):
            audio = self._draw_non_speech(length)
            labels = np.tile(UNLABELLED, (length, 1))
        else:
            audio, labels = self._draw_speech(length)
            audio = self._add_environment(audio)
        # Row i's window ends at row i + 1, as in the stream.
        starts = (np.arange(rows) * pace * HOP_SAMPLES).astype(int)
        power = spectra.compute_power_spectra(np.pad(audio, (self._window - HOP_SAMPLES, 0)), starts, self._window)
        return power * self._draw_microphone_response(), labels[(starts + HOP_SAMPLES // 2) // HOP_SAMPLES]

    def _compute_mel(self, power: FloatArray) -> FloatArray:
        warp = round(self._draw_log_uniform(0.84, 1.24) if self._draw_bool(0.8) else 1, 2)
        mel: FloatArray = power @ _get_filterbank(MEL_BAND_COUNT, WINDOW_SAMPLES, warp)
        if self._draw_bool(0.3):  # hides a few bands, so that no single one is relied on
            mel[:, (low := self._rng.integers(MEL_BAND_COUNT)) : low + self._rng.integers(2, 6)] *= 0.01
        return mel

    def _draw_speech(self, length: int) -> tuple[FloatArray, FloatArray]:
        """Stretches of one clip. Short ones, out of order, keep the network from learning words by heart."""
        clip, rng = self._speech.draw_clip(self._rng), self._rng
        phone = clip.labels[:, Label.PHONE]
        cuts = np.flatnonzero(np.diff(phone, prepend=-1, append=-1))
        pieces: list[tuple[int, int]] = []
        shuffled = self._draw_bool(0.25)
        if shuffled or len(phone) < length:
            spoken = np.flatnonzero(phone[cuts[:-1]])
            while spoken.size and sum(end - start for start, end in pieces) < length:
                first = rng.choice(spoken) if shuffled or pieces else spoken[0]
                last = min(first + (rng.integers(2, 7) if shuffled else 60), spoken[-1] + 1)
                before, after = (0, 0) if shuffled else rng.integers(45, size=2)
                first_row = int(cuts[first] - before if first == spoken[0] else cuts[first])
                pieces.append((max(first_row, 0), min(int(cuts[last] + after), len(phone))))
        start = int(rng.integers(max(len(phone) - length, 0) + 1))
        rows = np.resize(np.concatenate([np.arange(*piece) for piece in pieces or [(start, len(phone))]]), length)
        audio, labels = (clip.samples.reshape(-1, HOP_SAMPLES)[rows] / 32768).astype(np.float32), clip.labels[rows]
        if shuffled:
            labels[:, Label.JAW :] = np.nan
        if self._draw_bool(0.2):  # starts from, or stops at, dead silence
            quiet = slice(rng.integers(40)) if self._draw_bool(0.6) else slice(-rng.integers(10, 90), None)
            audio[quiet], labels[quiet] = 0, UNLABELLED
        return audio.ravel(), labels

    def _add_environment(self, audio: FloatArray) -> FloatArray:
        if self._draw_bool(0.2):
            audio = fftconvolve(audio, self._draw_impulse_response())[: len(audio)]
        level = audio.std()
        if self._draw_bool(0.48):
            audio = audio + self._draw_background(len(audio) // HOP_SAMPLES) * level * self._draw_gain(-24, -3)
        if self._draw_bool(0.05):
            babble = sum(self._draw_segment(self._speech, len(audio)) for _ in range(4))
            audio = audio + babble * level * self._draw_gain(-34, -20)
        if self._draw_bool(0.3):
            audio = audio + self._draw_noise(len(audio)) * level * self._draw_gain(-60, -20)
        if self._draw_bool(0.05):
            audio = np.tanh(audio / (level * self._rng.uniform(1, 4) + 1e-6))
        return audio.astype(np.float32)

    def _draw_non_speech(self, length: int) -> FloatArray:
        """Sounds that start and stop, so that an onset alone is not taken for a voice."""
        audio, row = self._draw_noise(length * HOP_SAMPLES) * self._draw_gain(-90, -25) * self._draw_bool(0.5), 0
        while row < length:
            row += int(self._rng.integers(70)) * self._draw_bool(0.8)
            stretch = audio[row * HOP_SAMPLES : (row := row + int(self._draw_log_uniform(15, 400))) * HOP_SAMPLES]
            stretch += self._draw_background(length)[: len(stretch)]
        return audio

    def _draw_background(self, length: int) -> FloatArray:
        return (
            self._draw_noise(length * HOP_SAMPLES)
            if self._draw_bool(0.2)
            else self._draw_segment(self._noise, length * HOP_SAMPLES)
        )

    def _draw_segment(self, source: ClipSampler, count: int) -> FloatArray:
        samples = source.draw_clip(self._rng).samples
        audio: FloatArray = np.resize(np.roll(samples, self._rng.integers(len(samples))), count).astype(np.float32)
        return audio / float(audio.std() + 30)

    def _draw_noise(self, count: int) -> FloatArray:
        """White noise, or a duller one."""
        white = self._white[self._rng.integers(len(self._white) - count) :][:count]
        dull: FloatArray = np.convolve(white, self._rng.uniform(0, 0.97) ** np.arange(24, dtype=np.float32), "same")
        return dull / float(dull.std())

    def _draw_impulse_response(self) -> FloatArray:
        """An impulse response: the direct sound, then a tail that dies in 0.15 to 0.8 s."""
        t = np.arange(SAMPLE_RATE * 2 // 5, dtype=np.float32) / SAMPLE_RATE
        tail = (self._draw_noise(len(t)) * 10 ** (-3 * t / self._draw_log_uniform(0.15, 0.8)) * (t > 0.003)).astype(
            np.float32
        )
        tail *= self._draw_gain(-16, 1) / np.linalg.norm(tail)
        tail[0] = 1
        return tail

    def _draw_microphone_response(self) -> FloatArray:
        """Power gain by frequency: level, tilt, colouring, and at times a telephone's band."""
        rng, octaves = self._rng, np.log2(self._frequencies_hz + 100)
        decibels = rng.uniform(-40, 0) + rng.normal(0, 1.3) * (octaves - 10)
        decibels += np.interp(octaves, np.linspace(6.6, 13, 8), rng.normal(0, 3, 8))
        if self._draw_bool(0.2):
            top = rng.choice([3400, 3900, 4000, 5500, 6500])
            decibels -= np.clip((self._frequencies_hz - top) / self._draw_log_uniform(1, 12), 0, 90)
        if self._draw_bool(0.2):
            decibels -= np.clip(rng.uniform(100, 350) - self._frequencies_hz, 0, None) / 5
        gain: FloatArray = (10 ** (decibels / 10)).astype(np.float32)
        return gain

    def _draw_bool(self, fraction: float) -> bool:
        return bool(self._rng.random() < fraction)

    def _draw_log_uniform(self, low: float, high: float) -> float:
        return float(low * (high / low) ** self._rng.random())

    def _draw_gain(self, low: float, high: float) -> float:
        return float(10 ** (self._rng.uniform(low, high) / 20))
