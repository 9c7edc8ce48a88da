"""Plots runs of this trainer or Caissa's over each other: as one offline web page, or as a picture."""

import argparse
from pathlib import Path

from cudatrainer.analysis.history import read_histories
from cudatrainer.analysis.panels import GROUPS, make_groups
from cudatrainer.analysis.setups import settings_among, validation_warnings
from cudatrainer.cli.options import RUNS_HELP, add_overwrite, checked
from cudatrainer.errors import TrainerError
from cudatrainer.support.atomic import atomic_write
from cudatrainer.support.log import log
from cudatrainer.support.outputs import check_output
from cudatrainer.support.values import matching

GROUP = f"({'|'.join(GROUPS)})"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", type=Path, nargs="+", metavar="DIR", help=RUNS_HELP)
    parser.add_argument(
        "--out", type=Path, default="report.html", metavar="FILE", help=".html, .png or .svg (default: %(default)s)"
    )
    parser.add_argument(
        "--plots",
        type=checked(matching(f"{GROUP}(,{GROUP})*", f"some of {','.join(GROUPS)}")),
        default=",".join(GROUPS),
        metavar="NAME,...",
        help="(default: %(default)s)",
    )
    add_overwrite(parser)


def run(arguments: argparse.Namespace) -> None:
    from cudatrainer.analysis.drawing import render, styled
    from cudatrainer.analysis.plots import whole_figure
    from cudatrainer.analysis.report import web_page

    runs, out = read_histories(arguments.runs), arguments.out
    inputs = (path for history in runs for path in history.files)
    check_output(out, inputs, (".html", ".png", ".svg"), overwrite=arguments.overwrite)
    groups = make_groups(runs, arguments.plots.split(","))
    if not groups:
        raise TrainerError("there are no rows to plot yet")
    warnings = list(validation_warnings(runs))
    for text in warnings:
        log.warning(text)
    with styled():
        if out.suffix.lower() == ".html":
            content = web_page(runs, groups)
        else:
            content = render(whole_figure(groups, settings_among(runs), warnings), out.suffix)
    with atomic_write(out) as file:
        file.write(content)
    print(f"Wrote {out}")
