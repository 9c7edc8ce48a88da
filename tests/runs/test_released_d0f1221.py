"""The runs of commit d0f1221 open with the same evals, and go on as that commit went on with them."""

import json
import tarfile
from pathlib import Path

import pytest

from tests.analysis.folders import section
from tests.support import eval_net, read_table, succeed

FIXTURES = Path(__file__).with_name("fixtures") / "d0f1221"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())
PROGRESS_COLUMNS = "positions", "learning_rate", "lambda", "train_rmse", "val_rmse"
# Another CPU may round the last bits differently. Another batch changes an error in its second digit.
TOLERANCE = 1e-4


@pytest.fixture
def unpack(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def unpack(name):
        for part in ("inputs", name):
            with tarfile.open(FIXTURES / f"{part}.tar.xz") as archive:
                archive.extractall(filter="data")

    return unpack


def assert_went_on_as_released(case):
    for path, expected in case["rows"].items():
        rows = [[float(row[column]) for column in PROGRESS_COLUMNS] for row in read_table(path)]
        assert rows == [pytest.approx(row, rel=TOLERANCE) for row in expected], path
    for path, expected in case["results"].items():
        assert [float(cell) for cell in read_table(path)[-1].values() if cell] == pytest.approx(expected, rel=TOLERANCE)


@pytest.mark.parametrize("name", EXPECTED)
def test_a_released_run_has_its_evals_and_carries_on(unpack, name):
    unpack(name)
    case = EXPECTED[name]
    checkpoint = Path(case["checkpoint"])
    (net,) = (path for suffix in (".pnn", ".bin") if (path := checkpoint.with_suffix(suffix)).exists())
    words = case["command"].split()
    arch = words[words.index("--arch") + 1] if "--arch" in words else "bullet-simple"
    for rows in (eval_net(checkpoint), eval_net(net, "--arch", arch)):
        assert [int(row["raw"]) for row in rows[::8]] == case["raw"]
    succeed(*words, "--iterations", case["next"])
    assert_went_on_as_released(case)


def test_its_error_is_one_of_training_data_and_is_ranked_apart(unpack):
    unpack("bullet-simple")
    words = EXPECTED["bullet-simple"]["command"].split()
    assert succeed(*words, "--iterations", 1).endswith("(a training error: it is of training data)\n")
    succeed(*words, "--name", "new", "--recipe", "caissa", "--iterations", 3)
    out = succeed("compareRuns", "bullet-simple", "new")
    assert [row[0] for row in section(out, "Ranking by the final error on training data")] == ["bullet-simple"]
    assert [row[0] for row in section(out, "Ranking by the final validation error")] == ["new"]


def test_a_released_sweep_keeps_its_finished_run(unpack):
    unpack("sweep")
    (folder,) = Path("sweep").iterdir()
    before = (folder / f"{folder.name}.ckpt").read_bytes()
    assert (
        section(succeed("sweep", "inputs/sweep.yaml"), "Ranking by the final error on training data")[0][2]
        == "0.265414"
    )
    assert (folder / f"{folder.name}.ckpt").read_bytes() == before
