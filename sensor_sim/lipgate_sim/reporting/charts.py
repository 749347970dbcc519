"""Small line charts, as SVG."""

from collections.abc import Mapping, Sequence
from html import escape
from math import ceil, floor, log10

CHART_WIDTH_PX = 440
CHART_HEIGHT_PX = 240
PLOT_LEFT_PX = 44
PLOT_RIGHT_PX = 424
PLOT_TOP_PX = 48
PLOT_BOTTOM_PX = 200
LINE_COLOURS = ("#2b6cb0", "#dd7a12", "#c8372d", "#2f8f5b", "#6a4fc9", "#666666")
MAX_TICK_INTERVALS = 5
MAX_MARKED_POINTS = 12
DEFAULT_AXIS_MAX = 5

type ChartPoints = Sequence[tuple[float, float]]


def _compute_ticks(max_value: float) -> list[float]:
    """Return ticks from 0 to at least `max_value`, in steps of 1, 2 or 5 times a power of ten."""
    min_step = max(max_value, 1e-9) / MAX_TICK_INTERVALS
    steps = (mantissa * 10.0 ** floor(log10(min_step)) for mantissa in (1, 2, 5, 10))
    step = min(step for step in steps if step >= min_step * 0.999)  # allows for rounding error
    return [step * index for index in range(ceil(max_value / step - 1e-9) + 1)]


def render_line_chart(title: str, x_label: str, lines: Mapping[str, ChartPoints], y_max: float | None = None) -> str:
    """Both axes start at 0. A line with an empty label has no legend entry."""
    all_points = [point for points in lines.values() for point in points]
    x_ticks = _compute_ticks(max((x for x, _ in all_points), default=0) or DEFAULT_AXIS_MAX)
    y_ticks = _compute_ticks(y_max or max((y for _, y in all_points), default=0) or DEFAULT_AXIS_MAX)

    def scale_x(x: float) -> int:
        return round(PLOT_LEFT_PX + (PLOT_RIGHT_PX - PLOT_LEFT_PX) * x / x_ticks[-1])

    def scale_y(y: float) -> int:
        return round(PLOT_BOTTOM_PX - (PLOT_BOTTOM_PX - PLOT_TOP_PX) * y / y_ticks[-1])

    elements = [f'<text x="4" y="16" font-weight="bold" font-size="13">{escape(title)}</text>']
    for y in y_ticks:
        elements.append(f'<path d="M{PLOT_LEFT_PX} {scale_y(y)}H{PLOT_RIGHT_PX}" stroke="#e2e2e2"/>')
        elements.append(f'<text x="{PLOT_LEFT_PX - 6}" y="{scale_y(y) + 4}" text-anchor="end">{y:g}</text>')
    for x in x_ticks:
        elements.append(f'<text x="{scale_x(x)}" y="{PLOT_BOTTOM_PX + 16}" text-anchor="middle">{x:g}</text>')
    centre_x = (PLOT_LEFT_PX + PLOT_RIGHT_PX) // 2
    elements.append(f'<text x="{centre_x}" y="{CHART_HEIGHT_PX - 6}" text-anchor="middle">{escape(x_label)}</text>')
    legend = ""
    for (label, points), colour in zip(lines.items(), LINE_COLOURS, strict=False):
        pixels = [(scale_x(x), scale_y(y)) for x, y in points]
        coordinates = " ".join(f"{x},{y}" for x, y in pixels)
        elements.append(f'<polyline points="{coordinates}" fill="none" stroke="{colour}" stroke-width="2"/>')
        if len(pixels) <= MAX_MARKED_POINTS:
            elements += [f'<circle cx="{x}" cy="{y}" r="2.5" fill="{colour}"/>' for x, y in pixels]
        if label:
            legend += f'<tspan fill="{colour}" dx="{12 if legend else 0}">● {escape(label)}</tspan>'
    size = f'width="{CHART_WIDTH_PX}" height="{CHART_HEIGHT_PX}"'
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" role="img" viewBox="0 0 {CHART_WIDTH_PX} {CHART_HEIGHT_PX}" {size}'
        f' font-family="sans-serif" font-size="11" fill="#222"><title>{escape(title)}</title>'
        f'<rect {size} fill="#fff"/>{"".join(elements)}<text x="{PLOT_LEFT_PX}" y="35">{legend}</text></svg>'
    )
