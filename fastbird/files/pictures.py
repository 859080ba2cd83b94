"""Small pictures: line charts as SVG, and spectrograms as images."""

from collections.abc import Sequence
from html import escape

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
