import shutil

import pytest

from tests.support import train

RECIPE = {"iterations": 12, "detailsInterval": 4096, "threads": 1}


@pytest.fixture(scope="session")
def runs(tmp_path_factory):
    """Real runs, by folder. No test may change them."""
    root = tmp_path_factory.mktemp("runs")
    train(root / "base", **RECIPE)
    train(root / "twin", **RECIPE)
    train(root / "fast", **RECIPE, LR=3e-3)
    train(root / "resumed", **RECIPE | {"iterations": 6})
    train(root / "resumed", **RECIPE | {"iterations": 6}, resume="auto")
    train(root / "coarse", **RECIPE | {"iterations": 7}, positionsPerIteration=1536)
    train(root / "reseeded", **RECIPE, seed=7, validationSeed=7)
    return root


@pytest.fixture
def copy(runs, tmp_path):
    """The text files of the run `base`, in a folder of another name."""
    return shutil.copytree(runs / "base", tmp_path / "copy", ignore=shutil.ignore_patterns("*.pnn", "*.ckpt"))
