"""The race's tables and plot, from its saved rows."""

from __future__ import annotations

import statistics
from pathlib import Path
from typing import Any

Row = dict[str, Any]

FREEZE, BUNDLE, SEARCH = "tilewright freeze", "tilewright bundle", "tilewright search"
FASTEST = "fastest peer"
CONTENDERS = (
    "eager",
    "Inductor",
    "Inductor freezing",
    "ONNX Runtime",
    "OpenVINO",
    "tilewright",
    FREEZE,
    BUNDLE,
    SEARCH,
)
# Ours, and the contender that it is set against.
COMPARISONS = {
    "freeze against fastest peer": (FREEZE, FASTEST),
    "bundle against fastest peer": (BUNDLE, FASTEST),
    "search against fastest peer": (SEARCH, FASTEST),
    "no options against Inductor": ("tilewright", "Inductor"),
    "no options against eager": ("tilewright", "eager"),
}
PLOTTED = {"freeze against fastest peer": "#9ecae1", "bundle against fastest peer": "#08519c"}


def _contenders(rows: list[Row]) -> list[str]:
    present = {name for row in rows for name in row}
    return [name for name in CONTENDERS if name in present]


def _times(row: Row) -> dict[str, float]:
    times = {name: row[name]["ms"] for name in _contenders([row]) if "ms" in row[name]}
    return times | {FASTEST: min(time for name, time in times.items() if not name.startswith("tilewright"))}


def _ratios(row: Row) -> Row:
    times = _times(row)
    known = {column: pair for column, pair in COMPARISONS.items() if times.keys() >= set(pair)}
    return {column: times[other] / times[ours] for column, (ours, other) in known.items()}


def tables(rows: list[Row]) -> dict[str, list[Row]]:
    """The race's tables, by their titles."""
    ratios, standings = [_ratios(row) for row in rows], []
    for row, ratio in zip(rows, ratios, strict=True):
        times, frozen = _times(row), row.get(FREEZE, {})
        fastest = next(name for name, time in times.items() if time == times[FASTEST])
        share = (
            {"share of the roofline": f"{frozen['least ms'] / frozen['ms']:.0%}"}
            if "least ms" in frozen
            else {}
        )
        standings.append({"workload": row["workload"], FASTEST: fastest, **ratio, **share})
    columns = {column: [x[column] for x in ratios if column in x] for column in COMPARISONS}
    for name, summary in {"geometric mean": statistics.geometric_mean, "lowest": min}.items():
        standings.append({"workload": name} | {column: summary(x) for column, x in columns.items() if x})
    names = _contenders(rows)
    return {
        "Standings": standings,
        "Times": [
            {"workload": row["workload"]} | {name: row.get(name, "not run") for name in names} for row in rows
        ],
    }


def plot(rows: list[Row], path: Path) -> None:
    from matplotlib.figure import Figure

    raced = {row["workload"]: ratios for row in rows if (ratios := _ratios(row)).keys() & PLOTTED}
    figure = Figure(figsize=(11, 4), layout="constrained")
    axes, width = figure.subplots(), 0.8 / len(PLOTTED)
    for number, (column, colour) in enumerate(PLOTTED.items()):
        places = [place + (number - (len(PLOTTED) - 1) / 2) * width for place in range(len(raced))]
        axes.bar(
            places, [x.get(column, 0) for x in raced.values()], width, label=column.split()[0], color=colour
        )
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xticks(range(len(raced)), list(raced), rotation=45, ha="right")
    axes.set_ylabel("against the fastest peer")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=100)
