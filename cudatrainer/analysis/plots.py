"""Draws panels. They are placed in inches, because a layout engine takes seconds for fifty of them."""

import math
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from cudatrainer.analysis.drawing import FAINT, blank_figure
from cudatrainer.analysis.panels import Curve, Group, Panel
from cudatrainer.analysis.setups import Setting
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
LEADERS = 3
BARS_WIDTH = 0.8  # of the room that a subject has
WARNING_COLOUR, WARNING_LETTERS = "#b3261e", 160


def colour_of(setting: int) -> str:
    return COLOURS[setting % len(COLOURS)]


def dashes_of(setting: int) -> str:
    return DASHES[setting // len(COLOURS) % len(DASHES)]


def legend_of(setting: Setting) -> str:
    return setting.label + (f" ({len(setting.runs)} seeds)" if len(setting.runs) > 1 else "")


def _by_setting(panel: Panel, settings: Sequence[Setting]) -> Panel:
    """The seeds of a setting become one `run`, and so get one colour."""
    numbers = {run: number for number, setting in enumerate(settings) for run in setting.runs}
    return panel._replace(curves=[curve._replace(run=numbers[curve.run]) for curve in panel.curves])


def _short(amount: float, _: object) -> str:
    suffix = max((s for s, unit in SUFFIXES.items() if abs(amount) >= unit), key=SUFFIXES.__getitem__, default="")
    return f"{amount / SUFFIXES[suffix]:g}{suffix}"


def _zoom(axes: "Axes", curves: Sequence[Curve]) -> None:
    """To the last two thirds of the settings that end lowest."""
    by_end = dict.fromkeys(curve.run for curve in sorted(curves, key=lambda curve: curve.values[-1]))
    leaders = [curve for curve in curves if curve.run in list(by_end)[:LEADERS]]
    top = max(curve.values[len(curve.values) // 3 :].max() for curve in leaders)
    bottom = min(curve.low.min() for curve in leaders)
    if top > bottom:
        axes.set_ylim(bottom - 0.05 * (top - bottom), top + 0.05 * (top - bottom))


def _make_logarithmic(axes: "Axes") -> None:
    from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

    axes.set_yscale("log", nonpositive="mask")
    bottom, top = axes.get_ylim()
    # Within a decade, its powers alone would leave the axis without a number.
    sparse = LogLocator(subs=(1, 2, 5) if top < 100 * bottom else (1,))
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]) if top < 5 * bottom else sparse)
    axes.yaxis.set_minor_locator(NullLocator())


def _covers(upper: Curve, lower: Curve) -> bool:
    heights = np.interp(upper.positions, lower.positions, lower.values, np.nan, np.nan)
    return bool(np.isclose(heights, upper.values, rtol=0.01, atol=0).mean() > 0.5)


def _draw_panel(axes: "Axes", panel: Panel, span: tuple[float, float], title_size: float) -> None:
    for index, curve in enumerate(panel.curves):
        colour = colour_of(curve.run)
        # A curve that others cover is drawn wider, so that it still shows.
        later = panel.curves[index + 1 :] if panel.coincides else []
        covers = len({other.run for other in later if other.run != curve.run and _covers(other, curve)})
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
    if panel.is_logarithmic and any((curve.values > 0).any() for curve in panel.curves):
        _make_logarithmic(axes)
    axes.xaxis.set_major_formatter(_short)
    axes.yaxis.set_major_formatter(_short if panel.is_rate else "{x:.6g}")
    if not panel.curves:
        axes.set_yticks([])
        axes.text(0.5, 0.5, "not recorded", color=FAINT, ha="center", va="center", transform=axes.transAxes)
    elif panel.zooms:
        _zoom(axes, panel.curves)
    elif panel.is_rate:
        axes.set_ylim(0, 1.2 * max(curve.values.max() for curve in panel.curves))


def _draw_bars(axes: "Axes", panel: Panel) -> None:
    width = BARS_WIDTH / len(panel.curves)
    for index, curve in enumerate(panel.curves):
        places, colour = curve.positions + (index + 0.5) * width - BARS_WIDTH / 2, colour_of(curve.run)
        # The edge keeps a bar without height visible, such as that of a single bias.
        axes.bar(places, curve.high - curve.low, 0.85 * width, curve.low, color=colour, edgecolor=colour, linewidth=0.8)
    axes.use_sticky_edges = False
    axes.set_xticks(range(len(panel.subjects)), panel.subjects, fontsize=7)
    axes.set_xlim(-0.5, len(panel.subjects) - 0.5)
    axes.set_title(panel.title, y=1, pad=5)
    axes.grid(axis="y")
    axes.set_axisbelow(True)


def _group_height(group: Group) -> float:
    return math.ceil(len(group.panels) / group.columns) * (ABOVE + group.height + BELOW)


def _draw_group(figure: "Figure", group: Group, settings: Sequence[Setting], top: float) -> None:
    positions = np.concatenate([curve.positions for panel in group.panels for curve in panel.curves])
    margin = 0.02 * (np.ptp(positions) or positions.max() or 1)
    # From zero, unless the runs were resumed far from it.
    span = 0 if positions.min() <= positions.max() / 2 else positions.min() - margin, positions.max() + margin
    pitch, height = (WIDTH - RIGHT) / group.columns, figure.get_figheight()
    for index, panel in enumerate(group.panels):
        row, column = divmod(index, group.columns)
        bottom = top - (row + 1) * (ABOVE + group.height + BELOW) + BELOW
        box = (column * pitch + LEFT) / WIDTH, bottom / height, (pitch - LEFT) / WIDTH, group.height / height
        title_size = min(10, 125 * (pitch - LEFT) / max(len(panel.title), 1))
        if panel.subjects:
            _draw_bars(figure.add_axes(box), _by_setting(panel, settings))
        else:
            _draw_panel(figure.add_axes(box), _by_setting(panel, settings), span, title_size)


def group_figure(group: Group, settings: Sequence[Setting]) -> "Figure":
    """Without a heading or a legend: a web page supplies those."""
    figure = blank_figure(WIDTH, _group_height(group))
    _draw_group(figure, group, settings, figure.get_figheight())
    return figure


def whole_figure(groups: Sequence[Group], settings: Sequence[Setting], warnings: Sequence[str] = ()) -> "Figure":
    from matplotlib.lines import Line2D

    labels = list(map(legend_of, settings))
    notes = [line for text in warnings for line in textwrap.wrap(f"Warning: {text}.", WARNING_LETTERS)]
    columns = max(1, int((WIDTH - 1) / (0.8 + LETTER * max(map(len, labels)))))
    legend_height = 0.15 + LEGEND_ROW * math.ceil(len(labels) / columns)
    plots_height = sum(HEADING + _group_height(group) for group in groups)
    figure = blank_figure(WIDTH, legend_height + LEGEND_ROW * len(notes) + plots_height)
    handles = [Line2D([], [], color=colour_of(run), ls=dashes_of(run), lw=2.5) for run in range(len(labels))]
    legend = figure.legend(handles, ["run"] * len(labels), loc="upper center", ncols=columns, fontsize=10)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(label)  # older versions drop a label that begins with an underscore
    top = figure.get_figheight() - legend_height
    for note in notes:
        top -= LEGEND_ROW
        figure.text(0.15 / WIDTH, (top + 0.05) / figure.get_figheight(), note, color=WARNING_COLOUR, fontsize=10)
    for group in groups:
        y = (top - HEADING + 0.08) / figure.get_figheight()
        figure.text(0.15 / WIDTH, y, group.title, fontsize=12, weight="bold")
        figure.text(1 - RIGHT / WIDTH, y, group.caption, color=FAINT, ha="right")
        _draw_group(figure, group, settings, top - HEADING)
        top -= HEADING + _group_height(group)
    return figure
