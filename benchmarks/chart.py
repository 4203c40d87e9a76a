"""Draws the README's chart. It runs in the environment that has Matplotlib."""

from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.axes import Axes

from benchmarks.report import Results, number

OUR_COLOURS = ["#0b6e99", "#74b9d8"]
PEER_COLOURS = ["#e08e45", "#8d6cab", "#7d8b92"]
GROUP_HEIGHT = 0.8


def draw(panels: dict[str, Results], caption: str, path: Path) -> None:
    plt.rcParams.update({"font.size": 9, "axes.spines.top": False, "axes.spines.right": False})
    figure, axes = plt.subplots(
        1, len(panels), figsize=(6 * len(panels), 8.5), layout="constrained", squeeze=False
    )
    for panel, (title, results) in zip(axes[0], panels.items(), strict=True):
        _draw_panel(panel, title, results)
    figure.supxlabel(caption, fontsize=8, color="#555555")
    figure.savefig(path, dpi=130)


def _draw_panel(panel: Axes, title: str, results: Results) -> None:
    """Rows differ a thousandfold, so each bar is relative to the first contender's: ours."""
    names = list(dict.fromkeys(name for series in results.values() for name in series))
    colours = OUR_COLOURS[: sum(name.startswith("kernelserve") for name in names)] + PEER_COLOURS
    height = GROUP_HEIGHT / len(names)
    for place, (name, colour) in enumerate(zip(names, colours, strict=True)):
        rows = {row: series for row, series in enumerate(results.values()) if name in series}
        bars = panel.barh(
            [row + (place - (len(names) - 1) / 2) * height for row in rows],
            [series[name].median / series[names[0]].median for series in rows.values()],
            height,
            color=colour,
            label=name,
        )
        labels = [f"{number(series[name].median)} µs" for series in rows.values()]
        panel.bar_label(bars, labels, padding=3, fontsize=8 if len(results) < 8 else 6)
    panel.set_yticks(range(len(results)), list(results))
    panel.set_ylim(len(results) - 0.5, -0.5)
    panel.margins(x=0.15)
    panel.set_xlabel(f"Median time relative to {names[0]}\n(shorter is faster)")
    panel.set_title(title, loc="left", fontweight="bold", pad=36)
    panel.legend(
        loc="lower right",
        bbox_to_anchor=(1, 1),
        ncols=3 if len(names) > 4 else 4,
        frameon=False,
        borderaxespad=0,
    )
