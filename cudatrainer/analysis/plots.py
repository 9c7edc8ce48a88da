"""Draws panels. They are placed in inches, because a layout engine takes seconds for fifty of them."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from cudatrainer.analysis.drawing import FAINT, blank_figure
from cudatrainer.analysis.panels import Curve, Group, Panel
from cudatrainer.support.values import SUFFIXES

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Okabe and Ito's palette, which colour-blind readers can tell apart, and then three more.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#333333", "#7b3fbf", "#8c564b", "#9aa800")
DASHES = ("solid", "dashed", "dashdot")
WIDTH, LEFT, RIGHT, ABOVE, BELOW = 13.0, 0.7, 0.15, 0.3, 0.35
HEADING, LEGEND_ROW, LETTER = 0.35, 0.25, 0.085
MARKED_POINTS = 12
SETTLING_SHARE = 0.03


def colour_of(run: int) -> str:
    return COLOURS[run % len(COLOURS)]


def dashes_of(run: int) -> str:
    return DASHES[run // len(COLOURS) % len(DASHES)]


def _short(amount: float, _: object) -> str:
    suffix = max((s for s, unit in SUFFIXES.items() if abs(amount) >= unit), key=SUFFIXES.__getitem__, default="")
    return f"{amount / SUFFIXES[suffix]:g}{suffix}"


def _zoom(axes: "Axes", curves: Sequence[Curve]) -> None:
    top = max(curve.high[int(SETTLING_SHARE * len(curve.high)) :].max() for curve in curves)
    bottom = min(curve.low.min() for curve in curves)
    if top > bottom:
        axes.set_ylim(bottom - 0.05 * (top - bottom), top + 0.05 * (top - bottom))


def _covers(upper: Curve, lower: Curve) -> bool:
    heights = np.interp(upper.positions, lower.positions, lower.values, np.nan, np.nan)
    return bool(np.isclose(heights, upper.values, rtol=0.01, atol=0).mean() > 0.5)


def _draw_panel(axes: "Axes", panel: Panel, span: tuple[float, float], title_size: float) -> None:
    for index, curve in enumerate(panel.curves):
        colour = colour_of(curve.run)
        # A curve that others cover is drawn wider, so that it still shows.
        covers = sum(_covers(later, curve) for later in panel.curves[index + 1 :]) if panel.coincides else 0
        if (curve.high > curve.low).any():
            axes.fill_between(curve.positions, curve.low, curve.high, color=colour, alpha=0.14, linewidth=0)
        axes.plot(
            curve.positions,
            curve.values,
            color=colour,
            linewidth=1.3 + 2 * min(covers, 3),
            linestyle="dotted" if curve.is_secondary else dashes_of(curve.run),
            marker=("x" if curve.is_secondary else "o") if len(curve.values) <= MARKED_POINTS else "",
            markersize=3,
        )
    axes.set_title(panel.title, fontsize=title_size, y=1, pad=5)
    axes.set_xlim(span)
    axes.grid()
    axes.set_axisbelow(True)
    axes.locator_params(nbins=5, steps=[1, 2, 2.5, 5, 10])
    axes.xaxis.set_major_formatter(_short)
    axes.yaxis.set_major_formatter(_short if panel.is_rate else "{x:.6g}")
    if not panel.curves:
        axes.set_yticks([])
        axes.text(0.5, 0.5, "not recorded", color=FAINT, ha="center", va="center", transform=axes.transAxes)
    elif panel.zooms:
        _zoom(axes, panel.curves)
    elif panel.is_rate:
        axes.set_ylim(0, 1.2 * max(curve.values.max() for curve in panel.curves))


def _group_height(group: Group) -> float:
    return math.ceil(len(group.panels) / group.columns) * (ABOVE + group.height + BELOW)


def _draw_group(figure: "Figure", group: Group, top: float) -> None:
    positions = np.concatenate([curve.positions for panel in group.panels for curve in panel.curves])
    margin = 0.02 * (np.ptp(positions) or positions.max() or 1)
    # From zero, unless the runs were resumed far from it.
    span = 0 if positions.min() <= positions.max() / 2 else positions.min() - margin, positions.max() + margin
    pitch, height = (WIDTH - RIGHT) / group.columns, figure.get_figheight()
    for index, panel in enumerate(group.panels):
        row, column = divmod(index, group.columns)
        bottom = top - (row + 1) * (ABOVE + group.height + BELOW) + BELOW
        box = (column * pitch + LEFT) / WIDTH, bottom / height, (pitch - LEFT) / WIDTH, group.height / height
        _draw_panel(figure.add_axes(box), panel, span, min(10, 125 * (pitch - LEFT) / max(len(panel.title), 1)))


def group_figure(group: Group) -> "Figure":
    """Without a heading or a legend: a web page supplies those."""
    figure = blank_figure(WIDTH, _group_height(group))
    _draw_group(figure, group, figure.get_figheight())
    return figure


def whole_figure(groups: Sequence[Group], labels: Sequence[str]) -> "Figure":
    from matplotlib.lines import Line2D

    columns = max(1, int((WIDTH - 1) / (0.8 + LETTER * max(map(len, labels)))))
    legend_height = 0.15 + LEGEND_ROW * math.ceil(len(labels) / columns)
    figure = blank_figure(WIDTH, legend_height + sum(HEADING + _group_height(group) for group in groups))
    handles = [Line2D([], [], color=colour_of(run), ls=dashes_of(run), lw=2.5) for run in range(len(labels))]
    legend = figure.legend(handles, ["run"] * len(labels), loc="upper center", ncols=columns, fontsize=10)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(label)  # older versions drop a label that begins with an underscore
    top = figure.get_figheight() - legend_height
    for group in groups:
        y = (top - HEADING + 0.08) / figure.get_figheight()
        figure.text(0.15 / WIDTH, y, group.title, fontsize=12, weight="bold")
        figure.text(1 - RIGHT / WIDTH, y, "over positions trained", color=FAINT, ha="right")
        _draw_group(figure, group, top - HEADING)
        top -= HEADING + _group_height(group)
    return figure
