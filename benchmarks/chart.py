"""Draws the README's chart. It runs in the environment that has Matplotlib."""

import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.axes import Axes

from benchmarks.report import Panel, number, times
from benchmarks.timing import Series

OUR_COLOURS = ["#0b6e99", "#74b9d8"]
PEER_COLOURS = ["#e08e45", "#7d8b92", "#8d6cab"]
GROUP_HEIGHT = 0.8
LABEL_WIDTH = 14  # characters
# In inches.
COLUMN_WIDTH, BAR_HEIGHT, PANEL_MARGINS = 6, 0.19, 0.9


def draw(panels: Sequence[Panel], caption: str, path: Path) -> None:
    plt.rcParams.update({"font.size": 9, "axes.spines.top": False, "axes.spines.right": False})
    columns: list[list[Panel]] = [[] for _ in panels[:2]]
    for panel in panels:
        min(columns, key=_height).append(panel)
    size = COLUMN_WIDTH * len(columns), max(map(_height, columns)) + 0.5
    figure = plt.figure(figsize=size, layout="constrained")
    parts = figure.subfigures(1, len(columns), squeeze=False)[0]
    for part, column in zip(parts, columns, strict=True):
        heights = [_bars(panel) for panel in column]
        axes = part.subplots(len(column), squeeze=False, height_ratios=heights)[:, 0]
        for each, panel in zip(axes, column, strict=True):
            _draw_panel(each, panel)
    figure.supxlabel(
        f"Speed against the fastest peer: longer is faster.\n{caption}", fontsize=8, color="#555555"
    )
    figure.savefig(path, dpi=130)


def _names(panel: Panel) -> list[str]:
    return list(dict.fromkeys(name for series in panel.results.values() for name in series))


def _bars(panel: Panel) -> int:
    return len(panel.results) * len(_names(panel))


def _height(column: Sequence[Panel]) -> float:
    return sum(_bars(panel) * BAR_HEIGHT + PANEL_MARGINS for panel in column)


def _draw_panel(axes: Axes, panel: Panel) -> None:
    """Rows differ a thousandfold, so a bar's length is relative, and its label is not."""
    names, results = _names(panel), list(panel.results.values())
    ours = [name for name in names if name.startswith("kernelserve")]
    fastest = [_fastest_peer(series, ours) for series in results]
    height = GROUP_HEIGHT / len(names)
    colours = OUR_COLOURS[: len(ours)] + PEER_COLOURS
    for place, (name, colour) in enumerate(zip(names, colours, strict=False)):
        rows = {row: series[name] for row, series in enumerate(results) if name in series}
        speeds = [fastest[row].over(series) for row, series in rows.items()]
        places = [row + (place - (len(names) - 1) / 2) * height for row in rows]
        bars = axes.barh(places, speeds, height, color=colour, label=name)
        labels = [
            _amount(series, panel.as_rates) + (f", {times(speed)}" if name in ours else "")
            for series, speed in zip(rows.values(), speeds, strict=True)
        ]
        weight = "bold" if name in ours else "normal"
        axes.bar_label(bars, labels, padding=3, fontsize=8, fontweight=weight)
    axes.set_yticks(range(len(results)), [textwrap.fill(row, LABEL_WIDTH) for row in panel.results])
    axes.set_ylim(len(results) - 0.5, -0.5)
    axes.set_xticks([0, 1], ["0", "1x"])
    axes.margins(x=0.42)
    axes.set_title(panel.title, loc="left", fontweight="bold", pad=20)
    axes.legend(
        loc="lower left",
        bbox_to_anchor=(0, 1),
        ncols=len(names),
        fontsize=8,
        frameon=False,
        borderaxespad=0,
        columnspacing=0.8,
        handlelength=0.8,
        handletextpad=0.3,
    )


def _fastest_peer(series: Mapping[str, Series], ours: Sequence[str]) -> Series:
    """By the ratios within each round, as in the report's tables."""
    peers = (each for name, each in series.items() if name not in ours)
    return min(peers, key=lambda peer: peer.over(series[ours[0]]))


def _amount(series: Series, as_rate: bool) -> str:
    if as_rate:
        return f"{number(1e6 / series.median)} a second"
    return (
        f"{number(series.median / 1000)} ms" if series.median >= 1000 else f"{series.median:.0f} µs"
    )
