"""A PNG plot of the waveform, the mouth's rig channels and the mouth cues."""

import math
from itertools import pairwise
from typing import IO

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from lipgate_edge.export.motion_source import MotionSource
from lipgate_models.array_types import FloatArray
from lipgate_models.face import mouth_shapes
from lipgate_models.lipsync import FPS
from lipgate_models.rig import Channel

_WIDTH_PX = 1600
_PANEL_HEIGHT_PX = 96
_PANEL_GAP_PX = 14
_LEFT_MARGIN_PX = 110
_MARGIN_PX = 24
_FONT_SIZE_PX = 13
_SUPERSAMPLING = 2  # Pillow does not anti-alias lines
_MAX_ENVELOPE_BINS = 4 * _WIDTH_PX
_MAX_TICK_COUNT = 16
_MAX_CUE_DURATION_S = 20  # a longer plot has no space for the letters of the cues
_MIN_PEAK_AMPLITUDE = 1e-4

_TEXT_COLOUR = "#1f2933"
_GRID_COLOUR = "#dde2e8"
_PANEL_COLOUR = "#f6f8fa"
_WAVEFORM_COLOUR = "#7b8794"
_BLUE = "#1f6fd0"
_ORANGE = "#e07b00"
_GREEN = "#12906b"

_MOTION_PANELS = [  # the range of the y axis, and the colour of each channel
    ((0, 1), {Channel.GAP: _BLUE, Channel.JAW: _ORANGE}),
    ((-1, 1), {Channel.WIDTH: _BLUE, Channel.ROUND: _ORANGE}),
    ((0, 1), {Channel.PRESS: _BLUE, Channel.BITE: _ORANGE, Channel.TEETH: _GREEN}),
    ((0, 1), {Channel.TONGUE_UP: _BLUE, Channel.TONGUE_OUT: _ORANGE, Channel.TONGUE_BACK: _GREEN}),
]


class MotionPlot:
    """Collects the audio and motion of `source` while a format's writer iterates over it. Then call `write_png`."""

    def __init__(self, source: MotionSource, extended_shapes: str = mouth_shapes.EXTENDED_SHAPES) -> None:
        self._source = source
        self._extended_shapes = extended_shapes
        self._audio = _MinMaxEnvelope(1, source.sample_rate)
        self._motion = _MinMaxEnvelope(len(Channel), FPS)
        source.audio_listeners.append(self._audio.add_samples)
        source.motion_listeners.append(self._motion.add_samples)

    def write_png(self, file: IO[bytes]) -> None:
        figure = _PlotFigure(self._source.duration_s, panel_count=1 + len(_MOTION_PANELS))
        peak = max(float(self._audio.maxima.max()), -float(self._audio.minima.min()), _MIN_PEAK_AMPLITUDE)
        figure.draw_legend(0, {"sound": _TEXT_COLOUR})
        figure.draw_envelope(0, self._audio, 0, (-peak, peak), _WAVEFORM_COLOUR, line_width=1)
        for panel_index, (y_range, colours) in enumerate(_MOTION_PANELS, 1):
            legend = {channel.name.lower().replace("_", " "): colour for channel, colour in colours.items()}
            figure.draw_legend(panel_index, legend)
            for channel, colour in reversed(colours.items()):
                figure.draw_envelope(panel_index, self._motion, channel, y_range, colour, line_width=3)
        if self._source.duration_s <= _MAX_CUE_DURATION_S:  # each bin is then one frame
            cues = mouth_shapes.generate_cues([self._motion.maxima], self._extended_shapes)
            figure.draw_cues([(frame_index / FPS, shape) for frame_index, shape in cues])
        figure.image.reduce(_SUPERSAMPLING).save(file, "PNG")


class _MinMaxEnvelope:
    """The minima and maxima of a growing signal, in at most _MAX_ENVELOPE_BINS bins of equal size."""

    def __init__(self, channel_count: int, sample_rate: int) -> None:
        self.sample_rate = sample_rate
        self.samples_per_bin = 1
        self.minima: FloatArray = np.empty((0, channel_count), np.float32)
        self.maxima = self.minima.copy()
        self._unbinned = self.minima.copy()

    def add_samples(self, samples: FloatArray) -> None:
        samples = np.concatenate([self._unbinned, samples.reshape(len(samples), -1)])
        channel_count = samples.shape[1]
        binned_count = len(samples) - len(samples) % self.samples_per_bin
        bins = samples[:binned_count].reshape(-1, self.samples_per_bin, channel_count)
        self._unbinned = samples[binned_count:]
        self.minima = np.concatenate([self.minima, bins.min(1)])
        self.maxima = np.concatenate([self.maxima, bins.max(1)])
        while len(self.minima) > _MAX_ENVELOPE_BINS:
            if len(self.minima) % 2:  # the unpaired last bin is converted back to samples with the same extremes
                extremes = np.stack([self.minima[-1], self.maxima[-1]])
                restored = np.resize(extremes, (self.samples_per_bin, channel_count))
                self._unbinned = np.concatenate([restored, self._unbinned])
            self.minima = np.minimum(self.minima[:-1:2], self.minima[1::2])
            self.maxima = np.maximum(self.maxima[:-1:2], self.maxima[1::2])
            self.samples_per_bin *= 2


class _PlotFigure:
    """Stacked panels with a common time axis. Coordinates are in output pixels; line widths are supersampled."""

    def __init__(self, duration_s: float, panel_count: int) -> None:
        self._duration_s = duration_s
        bottom = _get_panel_top(panel_count) - _PANEL_GAP_PX
        height = bottom + 2 * _MARGIN_PX
        self.image = Image.new("RGB", (_WIDTH_PX * _SUPERSAMPLING, height * _SUPERSAMPLING), "white")
        self._draw = ImageDraw.Draw(self.image)
        self._font = ImageFont.load_default(_FONT_SIZE_PX * _SUPERSAMPLING)
        for top in map(_get_panel_top, range(panel_count)):
            box = self._get_x(0), top, self._get_x(duration_s), top + _PANEL_HEIGHT_PX
            self._draw.rectangle([edge * _SUPERSAMPLING for edge in box], _PANEL_COLOUR)
        for t in np.arange(0, duration_s, _choose_tick_interval(duration_s)).tolist():
            x = self._get_x(t)
            self._draw_line([x, _get_panel_top(0), x, bottom + 4], _GRID_COLOUR)
            self._draw_text(x, bottom + 16, f"{t:g} s", _TEXT_COLOUR, anchor="mm")

    def draw_legend(self, panel_index: int, colours_by_label: dict[str, str]) -> None:
        line_height = 18
        first_y = _get_panel_top(panel_index) + (_PANEL_HEIGHT_PX - line_height * (len(colours_by_label) - 1)) / 2
        for index, (label, colour) in enumerate(colours_by_label.items()):
            self._draw_label(first_y + line_height * index, label, colour)

    def draw_envelope(
        self,
        panel_index: int,
        envelope: _MinMaxEnvelope,
        channel: int,
        y_range: tuple[float, float],
        colour: str,
        line_width: int,
    ) -> None:
        min_value, max_value = y_range
        values = np.column_stack([envelope.minima[:, channel], envelope.maxima[:, channel]]).ravel()
        bin_width_px = self._get_x(envelope.samples_per_bin / envelope.sample_rate) - _LEFT_MARGIN_PX
        xs = _LEFT_MARGIN_PX + np.arange(len(values)) // 2 * bin_width_px
        ys = _get_panel_top(panel_index) + _PANEL_HEIGHT_PX * (max_value - values) / (max_value - min_value)
        self._draw_line(np.column_stack([xs, ys]).ravel().tolist(), colour, line_width)

    def draw_cues(self, cues: list[tuple[float, str]]) -> None:
        """Draw each (start in seconds, shape) above the first panel."""
        y = _get_panel_top(0) - 16
        self._draw_label(y, "shape", _TEXT_COLOUR)
        for (start_s, shape), (end_s, _) in pairwise([*cues, (self._duration_s, "")]):
            x = self._get_x(start_s)
            self._draw_line([x, y - 9, x, y + 16], _GRID_COLOUR)
            self._draw_text(self._get_x((start_s + end_s) / 2), y, shape, _TEXT_COLOUR, anchor="mm")

    def _get_x(self, t: float) -> float:
        return _LEFT_MARGIN_PX + t / self._duration_s * (_WIDTH_PX - _LEFT_MARGIN_PX - _MARGIN_PX)

    def _draw_line(self, coordinates: list[float], colour: str, width: int = _SUPERSAMPLING) -> None:
        self._draw.line([coordinate * _SUPERSAMPLING for coordinate in coordinates], colour, width)

    def _draw_text(self, x: float, y: float, text: str, colour: str, anchor: str) -> None:
        self._draw.text((x * _SUPERSAMPLING, y * _SUPERSAMPLING), text, colour, self._font, anchor)

    def _draw_label(self, y: float, text: str, colour: str) -> None:
        self._draw_text(_LEFT_MARGIN_PX - 12, y, text, colour, anchor="rm")


def _get_panel_top(panel_index: int) -> int:
    return 2 * _MARGIN_PX + panel_index * (_PANEL_HEIGHT_PX + _PANEL_GAP_PX)


def _choose_tick_interval(duration_s: float) -> float:
    """Return 1, 2 or 5 times a power of ten, in seconds."""
    power_of_ten: float = 10 ** math.floor(math.log10(duration_s / 12))
    intervals = (power_of_ten * factor for factor in (1, 2, 5, 10))
    return next(interval for interval in intervals if duration_s / interval <= _MAX_TICK_COUNT)
