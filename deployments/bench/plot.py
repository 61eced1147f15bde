"""Draws results, with a panel for each comparison. It needs the extra `plot`."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from deployments.bench.figures import Result, Run
from deployments.bench.report import comparisons, number

_COLUMNS = 2


def draw(runs: Sequence[Run], path: Path) -> None:
    panels = list(comparisons(runs))
    names = dict.fromkeys(result.server for _, results in panels for result in results)
    colors = {name: f"C{at}" for at, name in enumerate(names)}
    columns = min(_COLUMNS, len(panels))
    rows = math.ceil(len(panels) / columns)
    height = 0.9 + 0.3 * max(len(results) for _, results in panels)
    # A server's name is plain text, whatever dollar signs it has.
    with rc_context({"font.size": 9, "text.parse_math": False, "svg.fonttype": "none"}):
        figure = Figure((5 * columns, rows * height + 0.3), dpi=150, layout="constrained")
        for at, (title, results) in enumerate(panels, 1):
            _panel(figure.add_subplot(rows, columns, at), title, results, colors)
        figure.supxlabel("A bar is the median of the rounds, and a dot is one round.", size=8)
        figure.savefig(path)


def _panel(axes: Axes, title: str, results: Sequence[Result], colors: Mapping[str, str]) -> None:
    widest = 0.0
    for at, result in enumerate(results):
        label, end = "failed", 0.0
        if figures := result.figures:
            axes.barh(at, figures.value, 0.7, color=colors[result.server], alpha=0.75)
            axes.plot(figures.rounds, [at] * len(figures.rounds), "k.", markersize=3)
            ratio = f" ({result.ratio:.2f}x)" if at and result.ratio is not None else ""
            label, end = number(figures.value) + ratio, max(figures.rounds)
        axes.annotate(label, (end, at), (5, 0), textcoords="offset points", va="center")
        widest = max(widest, end)
    measure = results[0].measure
    axes.set_title(title, loc="left", weight="bold")
    axes.set_xlabel(f"{measure} ({'lower' if measure.endswith('ms') else 'higher'} is better)")
    axes.set_xlim(0, 1.35 * widest or 1)
    axes.set_ylim(len(results) - 0.5, -0.5)
    axes.set_yticks(range(len(results)), [result.server for result in results])
    axes.spines[["top", "right"]].set_visible(False)
