"""Draws the chart of docs/speed.md.

python -m benchmarks.chart benchmarks/results/cpu.json docs/speed.png
"""

import argparse
import json
from pathlib import Path

_PANELS = {
    "loader": "Loading",
    "training": "Training rexnet150",
    "predict, EfficientNet-B0": "Predicting with EfficientNet-B0",
    "5 members": "Predicting with five rexnet150",
}


def main(results: str, out: str) -> None:
    from matplotlib.figure import Figure

    sections = json.loads(Path(results).read_text())
    figure = Figure(figsize=(8, 7.5), layout="constrained")
    heights = [len(sections[name]["contenders"]) for name in _PANELS]
    for axes, (name, title) in zip(figure.subplots(len(_PANELS), height_ratios=heights), _PANELS.items(), strict=True):
        found = dict(sorted(sections[name]["contenders"].items(), key=lambda entry: entry[1]["median"]))
        medians = [each["median"] for each in found.values()]
        spread = [[abs(each[end] - each["median"]) for each in found.values()] for end in ("min", "max")]
        colours = ["#1f6fb2" if contender.startswith("fastbird") else "#b4b9bf" for contender in found]
        bars = axes.barh(list(found), medians, xerr=spread, color=colours, error_kw={"linewidth": 0.8})
        axes.bar_label(bars, [f"{value:,.0f}" if value > 99 else f"{value:.3g}" for value in medians], padding=4)
        axes.set_title(f"{title}, {sections[name]['unit']}", loc="left", fontsize=11, fontweight="bold")
        axes.set_xticks([])
        axes.margins(x=0.12)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(out, dpi=100)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results")
    parser.add_argument("out")
    main(**vars(parser.parse_args()))
