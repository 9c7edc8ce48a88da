import subprocess
import sys
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest

from cudatrainer import Trainer
from cudatrainer.analysis.history import read_histories
from cudatrainer.analysis.lineage import head_starts
from cudatrainer.analysis.panels import MOST_POINTS, make_groups, thinned
from cudatrainer.analysis.setups import settings_among
from tests.analysis.folders import caissa_run
from tests.support import ROOT, assert_refused, command, read_table, tiny

image = pytest.importorskip("matplotlib.image")


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts, self.references = [], [], []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.references += [value for name, value in attributes if name.endswith(("src", "href"))]

    def handle_data(self, data):
        self.texts.append(data)


def plot(*arguments):
    outcome = command("plotRuns", *arguments)
    assert outcome.status == 0, outcome.err
    return outcome


def test_the_page_is_whole_and_offline(runs, tmp_path):
    plot(runs / "base", runs / "reseeded", "--out", tmp_path / "report.html")
    page = Page(tmp_path / "report.html")
    assert page.tags.count("svg") == 5
    assert all(reference.startswith("#") for reference in page.references)
    assert "://" not in (tmp_path / "report.html").read_text()
    titles = "Validation RMSE", "Learning rate", "Loading", "L3: smallest and largest", "k7/pp6/8/8/8/8/P7/K7 w"
    assert {*titles, "bucketLeak", "12345", "7"} <= set(page.texts)
    assert any("validation" in text and "reseeded" in text and "(seed)" in text for text in page.texts)


def test_names_and_commands_stay_text(tmp_path):
    name, line = "_<b>$x^$ & 棋", "train --name '<script>alert(1)</script>'"
    folder = caissa_run(tmp_path / name, range(2, 9), settings={"command": line, "<i>": "1"})
    plot(folder, "--plots", "errors", "--out", tmp_path / "report.html")
    page = Page(tmp_path / "report.html")
    assert {name, line, "<i>"} <= set(page.texts)
    assert not {"script", "b"} & set(page.tags)
    plot(folder, "--plots", "errors", "--out", tmp_path / "report.svg")
    assert name in ElementTree.parse(tmp_path / "report.svg").getroot().itertext()


def test_a_run_keeps_its_colour_where_another_has_no_curve(runs, tmp_path):
    from cudatrainer.analysis.plots import colour_of, whole_figure

    histories = read_histories([caissa_run(tmp_path / "young", range(2, 9)), runs / "base"])
    errors, _, _, weights, *_ = whole_figure(
        make_groups(histories, ["errors", "weights"]), settings_among(histories)
    ).axes
    assert [line.get_color() for line in errors.lines] == [colour_of(0), colour_of(1)]
    assert {line.get_color() for line in weights.lines} == {colour_of(1)}
    table = read_table(runs / "base" / "base-progress.tsv")
    assert errors.lines[1].get_xydata().tolist() == [[int(r["positions"]), float(r["train_rmse"])] for r in table]


def test_seeds_share_a_colour_and_the_leaders_set_the_range(tmp_path):
    from cudatrainer.analysis.plots import colour_of, whole_figure

    for rate, end in enumerate([0.12, 0.5, 0.11, 0.13]):
        for seed in (1, 2):
            settings = {"LR": rate, "seed": seed}
            caissa_run(
                tmp_path / f"lr{rate}-seed{seed}",
                range(2, 60),
                settings=settings,
                val_rmse=lambda k, _, end=end: end + 0.4 / k,
            )
    histories = read_histories([tmp_path])
    figure = whole_figure(make_groups(histories, ["errors"]), settings_among(histories))
    _, whole, leaders = figure.axes
    assert [line.get_color() for line in whole.lines] == [colour_of(run // 2) for run in range(8)]
    assert [text.get_text() for text in figure.legends[0].get_texts()] == [f"lr{rate} (2 seeds)" for rate in range(4)]
    assert whole.get_yscale() == "log" and 0.11 < leaders.get_ylim()[0] < 0.117 and 0.14 < leaders.get_ylim()[1] < 0.16
    plot(tmp_path, "--plots", "errors", "--out", tmp_path / "plot.svg")
    assert "not comparable" in " ".join(ElementTree.parse(tmp_path / "plot.svg").getroot().itertext())


def test_png(runs, tmp_path):
    plot(runs / "base", runs / "fast", "--plots", "schedules", "--out", tmp_path / "plot.PNG")
    pixels = np.round(255 * image.imread(tmp_path / "plot.PNG", "png")[..., :3])
    assert all((pixels == colour).all(axis=2).sum() > 200 for colour in ([0, 114, 178], [213, 94, 0]))


def test_thinning_keeps_a_spike():
    values = np.full(72000, 0.1)
    values[[5, 31234]] = np.nan, 0.9
    (curve,) = thinned(0, np.arange(72000), values)
    assert len(curve.values) == MOST_POINTS
    assert (curve.high.max(), curve.low.min()) == (0.9, 0.1)
    assert abs(curve.positions[curve.high.argmax()] - 31234) <= 72000 / MOST_POINTS


def test_bad_requests(runs, tmp_path):
    assert_refused(command("plotRuns", runs / "base", "--out", tmp_path / "x.pdf"), ".html or .png or .svg")
    assert_refused(command("plotRuns", runs / "base", "--plots", "loss"), "errors,schedules")
    assert_refused(command("plotRuns", caissa_run(tmp_path / "new", []), "--out", tmp_path / "x.png"), "no rows")
    assert not list(tmp_path.glob("x.*"))


def test_only_pictures_need_matplotlib_and_no_table_needs_numba(runs, tmp_path):
    script = f"""
import sys
sys.modules["matplotlib"] = sys.modules["numba"] = None
import cudatrainer.cli.inspect_net, cudatrainer.cli.permute_net
from cudatrainer.cli import main
assert main(["compareRuns", *sys.argv[1:]]) == 0
sys.exit(main(["plotRuns", *sys.argv[1:], "--out", {str(tmp_path / "x.png")!r}]))
"""
    arguments = [sys.executable, "-c", script, runs / "base", runs / "fast"]
    done = subprocess.run(arguments, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr.startswith("error: ") and "matplotlib" in done.stderr and done.stderr.count("\n") == 1


@pytest.fixture(scope="module")
def staged(tmp_path_factory):
    """Three stages, whose names do not sort in their order, in a folder that was renamed afterwards."""
    root = tmp_path_factory.mktemp("staged")
    stages = [{"stop_at": 5120}, {"name": "b", "stop_at": 4096}, {"name": "a", "stop_at": 4096, "startFrom": "net"}]
    with Trainer(tiny(root / "run", threads=1, stages=stages)) as trainer:
        trainer.run()
    return (root / "run").rename(root / "moved")


def test_stages_are_drawn_end_to_end(staged, tmp_path):
    (errors,) = make_groups(read_histories([staged]), ["errors"])
    ends = [curve.positions[[0, -1]].tolist() for curve in errors.panels[0].curves]
    assert ends == [[9216 + 3072, 9216 + 4096], [5120 + 3072, 9216], [3072, 5120]]
    plot(staged, "--plots", "errors", "--out", tmp_path / "report.html")
    assert not any(text.startswith("Ranking") for text in Page(tmp_path / "report.html").texts)


def test_a_run_is_drawn_from_the_point_at_which_its_net_was_taken(tmp_path):
    def branch(name, source):
        caissa_run(tmp_path / name, range(2, 5), 1000, {"name": name, "net": source, "started": "2020"})

    base = caissa_run(tmp_path / "base", range(2, 9), 1000, {"name": "base", "started": "2019"})
    (base / "base-settings-resume-0B.txt").write_text("startPositions=6000\nstarted=2021\n")
    branch("from-latest", "base/base.pnn")
    branch("from-snapshot", "base/base-0.000004B.pnn")
    branch("unrelated", "elsewhere/base/base.pnn")
    assert head_starts(read_histories([tmp_path])) == [0, 6000, 4000, 0]


def test_tables_of_one_row_become_bars(staged):
    from cudatrainer.analysis.plots import whole_figure

    histories = read_histories([staged / "stage1"])
    ranges, deviations, evals = whole_figure(
        make_groups(histories, ["weights", "tests"]), settings_among(histories)
    ).axes
    expected = [int(row["eval"]) for row in read_table(staged / "stage1/stage1-test-positions.tsv")]
    assert [bar.get_height() for bar in evals.patches] == expected
    assert evals.get_xticklabels()[0].get_text() == "start"
    row, bar = read_table(staged / "stage1/stage1-weights.tsv")[0], ranges.patches[0]
    assert ranges.get_xticklabels()[0].get_text() == f"{row['layer']} weights"
    drawn = bar.get_y(), bar.get_y() + bar.get_height(), deviations.patches[0].get_height()
    assert drawn == pytest.approx([float(row[column]) for column in ("w_min", "w_max", "w_std")])
