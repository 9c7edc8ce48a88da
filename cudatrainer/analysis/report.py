"""The plots and tables of runs as one web page, which loads nothing and runs no script."""

import re
from collections.abc import Iterable, Sequence
from html import escape

from cudatrainer.analysis.comparison import Comparison
from cudatrainer.analysis.drawing import render
from cudatrainer.analysis.history import History
from cudatrainer.analysis.lineage import last_stages
from cudatrainer.analysis.output import Section
from cudatrainer.analysis.panels import Group
from cudatrainer.analysis.plots import colour_of, dashes_of, group_figure, legend_of
from cudatrainer.analysis.setups import Setting, setting_rows, settings_among

STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #222; background: #fff; max-width: 1300px; margin: 0 auto;
       padding: 0 20px 40px }
header { position: sticky; top: 0; background: #fff; padding: 10px 0; border-bottom: 1px solid #ddd }
header span { display: inline-block; margin-right: 24px }
header i { display: inline-block; width: 24px; margin-right: 8px; vertical-align: middle }
h1 { font-size: 24px; margin: 20px 0 0 }
h2 { font-size: 17px; margin: 26px 0 6px }
h2 small { font-weight: normal; color: #666; margin-left: 8px }
svg { display: block; width: 100%; height: auto }
table { border-collapse: collapse; font-size: 14px; font-variant-numeric: tabular-nums }
th, td { text-align: left; vertical-align: top; padding: 3px 24px 3px 6px; border-bottom: 1px solid #eee }
td + td { overflow-wrap: anywhere }
.differs { background: #fff4d6 }
.warning { background: #fdecea; border-left: 4px solid #d55e00; padding: 6px 12px }
"""


def _row(cells: Iterable[str], tag: str = "td", is_marked: bool = False) -> str:
    opening = '<tr class="differs">' if is_marked else "<tr>"
    return opening + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"


def _section(section: Section) -> str:
    rows = [_row(cells, "td" if index else "th") for index, cells in enumerate(section.rows)]
    remarks = (f"<p>{escape(line)}</p>" for line in section.remark.splitlines())
    return f"<h2>{escape(section.title)}</h2><table>{''.join(rows)}</table>{''.join(remarks)}"


def _plot(number: int, group: Group, settings: Sequence[Setting]) -> str:
    svg = render(group_figure(group, settings), ".svg").decode()
    svg = re.sub(r' xmlns(:xlink)?="[^"]*"', "", svg[svg.index("<svg") :], count=2)
    svg = svg.replace('<g id="', f'<g id="plot{number}-')  # each figure numbers its parts from 1
    return f"<h2>{escape(group.title)}<small>{escape(group.caption)}</small></h2>{svg}"


def _legend_entry(index: int, setting: Setting) -> str:
    line = f"3px {dashes_of(index).replace('dashdot', 'dotted')} {colour_of(index)}"
    return f'<span><i style="border-top: {line}"></i>{escape(legend_of(setting))}</span>'


def web_page(runs: Sequence[History], groups: Sequence[Group]) -> bytes:
    comparison, labels, settings = Comparison(runs), [run.label for run in runs], settings_among(runs)
    finals = last_stages(runs)  # the stages of one run are no rivals
    rivals = Comparison(finals)
    rows = [_row([row.key, *row.values], is_marked=row.differs) for row in setting_rows(runs)]
    parts = [
        '<!DOCTYPE html><html lang="en"><head><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{escape(', '.join(labels))}</title><style>{STYLE}</style></head><body><h1>Training runs</h1>",
        f"<header>{''.join(_legend_entry(*entry) for entry in enumerate(settings))}</header>",
        *(f'<p class="warning">Warning: {escape(text)}.</p>' for text in comparison.warnings()),
        *map(_section, rivals.ranking() if len(finals) > 1 else []),
        *map(_section, [comparison.settings()] if len(runs) > 1 else []),
        *(_plot(number, group, settings) for number, group in enumerate(groups)),
        *map(_section, rivals.headlines()),
        f"<h2>All settings</h2><table>{_row(['setting', *labels], 'th')}",
        *rows,
        "</table></body></html>\n",
    ]
    return "\n".join(parts).encode()
