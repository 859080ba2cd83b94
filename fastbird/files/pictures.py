"""Small pictures: charts as SVG, and spectrograms as images."""

from collections.abc import Mapping, Sequence
from html import escape
from typing import NamedTuple

import numpy as np
from PIL import Image

CHART_SIZE = 300, 210
_LEFT = 46
_RIGHT = 288
_TOP = 28
_BOTTOM = 170
_DARK_TO_BRIGHT = np.array([(0, 0, 4), (81, 18, 124), (183, 55, 121), (252, 137, 97), (252, 253, 191)])

Range = tuple[float, float]


def line_chart(title: str, x_label: str, x: Sequence[float], y: Sequence[float], limits: Range | None = None) -> str:
    """An `<svg>` element. `limits` holds for both axes; by default they follow the data."""
    (x_low, x_high), (y_low, y_high) = (limits or _range(values) for values in (x, y))
    across = np.interp(x, (x_low, x_high), (_LEFT, _RIGHT))
    down = np.interp(y, (y_low, y_high), (_BOTTOM, _TOP))
    points = " ".join(dict.fromkeys(f"{a:.0f},{b:.0f}" for a, b in zip(across, down, strict=True)))
    parts = [
        f'<text x="{_LEFT}" y="16" font-weight="600" fill="#222">{escape(title)}</text>',
        f'<text x="{(_LEFT + _RIGHT) / 2}" y="{_BOTTOM + 32}" text-anchor="middle">{escape(x_label)}</text>',
    ]
    for share in (0, 0.5, 1):
        at_x = _LEFT + share * (_RIGHT - _LEFT)
        at_y = _BOTTOM + share * (_TOP - _BOTTOM)
        parts += [
            f'<path d="M{_LEFT} {at_y}H{_RIGHT}" stroke="#ddd"/>',
            f'<text x="{_LEFT - 6}" y="{at_y + 4}" text-anchor="end">{y_low + share * (y_high - y_low):.3g}</text>',
            f'<text x="{at_x}" y="{_BOTTOM + 16}" text-anchor="middle">{x_low + share * (x_high - x_low):.3g}</text>',
        ]
    parts.append(
        f'<polyline points="{points} {points.split()[-1]}" fill="none" stroke="#1f6fb2" stroke-width="2" '
        'stroke-linecap="round" stroke-linejoin="round"/>'
    )
    width, height = CHART_SIZE
    return f'<svg width="{width}" height="{height}" font-size="12" fill="#555">{"".join(parts)}</svg>'


def bar_chart(title: str, values: np.ndarray, labels: Mapping[int, str]) -> str:
    """An `<svg>` element, with `labels` under some of the bars. A NaN is marked as a gap."""
    top = _range([0, np.nanmax(values)])[1]
    width = (_RIGHT - _LEFT) / len(values)
    parts = [f'<text x="{_LEFT}" y="16">{escape(title)}</text>']
    for at, value in enumerate(values):
        height = (_BOTTOM - _TOP) * (1 if np.isnan(value) else value / top)
        left, right = (round(_LEFT + edge * width, 2) for edge in (at, at + 1))  # or a hairline would look like a gap
        box = f'x="{left}" y="{_BOTTOM - height:.1f}" width="{right - left:.2f}" height="{height:.1f}"'
        parts += [f'<rect {box} fill="{"#fbe4e2" if np.isnan(value) else "#1f6fb2"}"/>'] if height else []
    across = {_LEFT + (at + 0.5) * width: text for at, text in labels.items()}
    down = {_BOTTOM + share * (_TOP - _BOTTOM): _short(share * top) for share in (0, 0.5, 1)}
    size = f'width="{CHART_SIZE[0] + 12}" height="{_BOTTOM + 22}"'
    parts += _axes(across, down)
    return f'<svg {size} font-size="12" fill="#555" shape-rendering="crispEdges">{"".join(parts)}</svg>'


class Box(NamedTuple):
    label: str
    seconds: Range
    hz: Range


def spectrogram_chart(image_address: str, seconds: Range, hz: Range, boxes: Sequence[Box]) -> str:
    """An `<svg>` element: a picture of that stretch and band, with axes, and the parts of `boxes` that lie in it."""
    unit, unit_name = (1000, "kHz") if hz[1] > 2000 else (1, "Hz")
    area = f'x="{_LEFT}" y="{_TOP}" width="{_RIGHT - _LEFT}" height="{_BOTTOM - _TOP}"'
    parts = [
        f'<image {area} preserveAspectRatio="none" href="{image_address}"/>',
        f'<text x="{_LEFT - 6}" y="16" text-anchor="end">{unit_name}</text>',
        f'<text x="{(_LEFT + _RIGHT) / 2}" y="{_BOTTOM + 32}" text-anchor="middle">seconds</text>',
    ]
    for number, box in enumerate(boxes):
        left, right = np.interp(box.seconds, seconds, (_LEFT, _RIGHT)).round(1)
        bottom, top = np.interp(box.hz, hz, (_BOTTOM, _TOP)).round(1)
        line = max(top - 3, _TOP + 10 * (1 + number % 4))  # so that the names of neighbours do not collide
        parts += [
            f'<path class="box" d="M{left} {top}H{right}V{bottom}H{left}Z" fill="none" stroke="#5ff"/>',
            f'<text x="{min(left + 2, _RIGHT - 50)}" y="{line}" font-size="10" fill="#5ff">'
            f"{escape(box.label[:16])}</text>",
        ]
    across = {float(np.interp(at, seconds, (_LEFT, _RIGHT))): f"{at:.10g}" for at in _round_values(seconds)}
    down = {float(np.interp(at, hz, (_BOTTOM, _TOP))): f"{at / unit:g}" for at in _round_values(hz)}
    size = "{} {}".format(*CHART_SIZE)
    return f'<svg viewBox="0 0 {size}" font-size="12" fill="#555">{"".join(parts + _axes(across, down))}</svg>'


def _axes(across: Mapping[float, str], down: Mapping[float, str]) -> list[str]:
    """Ticks and their texts, by position."""
    ticks = [*(f"M{x:.1f} {_BOTTOM}v4" for x in across), *(f"M{_LEFT} {y:.1f}h-4" for y in down)]
    return [
        f'<path d="M{_LEFT} {_TOP}V{_BOTTOM}H{_RIGHT}{"".join(ticks)}" fill="none" stroke="#999"/>',
        *(f'<text x="{x:.1f}" y="{_BOTTOM + 17}" text-anchor="middle">{text}</text>' for x, text in across.items()),
        *(f'<text x="{_LEFT - 6}" y="{y + 4:.1f}" text-anchor="end">{text}</text>' for y, text in down.items()),
    ]


def _round_values(limits: Range) -> np.ndarray:
    """Up to six multiples of 1, 2 or 5 times a power of ten."""
    span = limits[1] - limits[0]
    step = next(step for step in 10 ** np.floor(np.log10(span / 5)) * np.array([1, 2, 5, 10]) if span / step < 5.01)
    return np.arange(np.ceil(limits[0] / step - 1e-6), np.floor(limits[1] / step + 1e-6) + 1) * step + 0.0


def _short(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def charts_file(charts: Sequence[str]) -> str:
    """Charts side by side, as an SVG file."""
    width, height = CHART_SIZE
    placed = "".join(f'<g transform="translate({at * width})">{chart}</g>' for at, chart in enumerate(charts))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{len(charts) * width}" height="{height}" '
        f'font-family="sans-serif"><rect width="100%" height="100%" fill="white"/>{placed}</svg>\n'
    )


def spectrogram_image(levels: np.ndarray, size: tuple[int, int]) -> Image.Image:
    """`levels` is [frequencies, frames] on a logarithmic scale. The quietest fifth is black."""
    shares = np.interp(levels[::-1], _range([np.quantile(levels, 0.2), levels.max()]), (0, 1))
    stops = np.linspace(0, 1, len(_DARK_TO_BRIGHT))
    pixels = np.stack([np.interp(shares, stops, channel) for channel in _DARK_TO_BRIGHT.T], axis=-1)
    return Image.fromarray(pixels.astype(np.uint8)).resize(size, Image.Resampling.BILINEAR)


def _range(values: Sequence[float]) -> Range:
    low = float(min(values))
    high = float(max(values))
    return low, high if high > low else low + 1
