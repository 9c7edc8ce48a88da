"""--frozenVariants and --factorizer."""

import numpy as np
import pytest

from cudatrainer.dataset.files import DataSet
from cudatrainer.dataset.sampler import Cursor
from cudatrainer.device.cpu import CpuDevice
from cudatrainer.formats.checkpoint import write_checkpoint
from cudatrainer.formats.exchange import read_any
from cudatrainer.formats.net_files import read_net
from cudatrainer.nets.model import pack
from cudatrainer.runs.folder import RunFolder
from cudatrainer.runs.loading import load_packed
from cudatrainer.runs.settings_file import read_settings_files
from cudatrainer.settings import Settings
from cudatrainer.training.data import TrainingData
from cudatrainer.training.loader import pinned_ring
from tests.analysis.folders import section
from tests.support import (
    SAMPLE,
    TINY_RUN,
    assert_refused,
    assert_same_state,
    assert_same_tensors,
    assert_warned,
    caissa,
    command,
    results,
    train,
    train_arguments,
)

FROZEN = {"freezeFeatureTransformer": True, "frozenVariants": "0,3,4,7"}


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    """A checkpoint whose factorizer and moments are under way."""
    folder = tmp_path_factory.mktemp("old") / "run"
    train(folder, iterations=3)
    return folder / "run.ckpt"


def test_frozen_variants_keep_their_weights_and_their_moments(device_name, old, tmp_path):
    train(tmp_path / "run", resume=old, **FROZEN, bucketLeak=0.5, device=device_name, iterations=1)
    before, after = read_any(old).model, read_any(tmp_path / "run/run.ckpt").model
    for earlier, later in zip(before.floats, after.floats, strict=True):
        for name in list(earlier)[3:]:
            assert earlier[name][3].any()
            assert np.flatnonzero((earlier[name] != later[name]).any(axis=(1, 2))).tolist() == [1, 2, 5, 6]
    assert_same_tensors(read_net(tmp_path / "run/run.pnn").tensors, pack(after).tensors)
    assert read_settings_files(RunFolder(tmp_path / "run"))[0]["frozenVariantsMask"] == "153"


def test_no_position_of_a_frozen_variant_is_trained_or_validated():
    data = TrainingData(Settings.from_flags(TINY_RUN | FROZEN | {"bucketLeak": 0.5}), DataSet([SAMPLE]), None)
    assert set(data.validation.output_buckets) == {1, 2, 5, 6} and len(data.validation.output_buckets) == 512
    with CpuDevice(1) as device:
        ring = pinned_ring(device, caissa(32).topology, 4096, threads=1)
        with data.loader(ring, 1, 0, Cursor()) as loader, loader.next_batch() as batch:
            assert np.flatnonzero(np.diff(batch.output_bucket_groups)).tolist() == [1, 2, 5, 6]
            assert batch.counts.positions == 4096


def test_a_frozen_run_resumes_bit_for_bit_and_thaws(old, tmp_path):
    (tmp_path / "run.yaml").write_text("frozenVariants: [7, 4, 3, 0]\nfreezeFeatureTransformer: true\n")
    start = {"net": old.with_suffix(".pnn"), "bucketLeak": 0.5}
    train(tmp_path / "whole", **start, **FROZEN, iterations=3)
    train(tmp_path / "split", **start, config=tmp_path / "run.yaml", iterations=2)
    train(tmp_path / "split", resume="auto", iterations=1)
    assert_same_state(tmp_path / "whole/whole.ckpt", tmp_path / "split/split.ckpt")
    assert "frozenVariantsMask" in command("compareRuns", old.parent, tmp_path / "whole").err

    command(
        "convertCheckpoint", tmp_path / "whole/whole.ckpt", tmp_path / "17", "--to", "caissa", "--arch", "caissa-17"
    )
    assert read_any(tmp_path / "17").run["settings"]["frozenVariants"] == [0, 1, 6, 7, 8, 9, 14, 15]
    assert "0,3,4,7 -> none" in train(tmp_path / "split", resume="auto", frozenVariants="none", iterations=0).out


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"freezeFeatureTransformer": None}, ["--freezeFeatureTransformer"]),
        ({"reviveDeadNeurons": True}, ["--reviveDeadNeurons"]),
        ({"frozenVariants": "0,1,2,3,4,5,6,7"}, ["every output bucket"]),
        ({"frozenVariants": "0,1,14,15"}, ["caissa-15", "0 to 7"]),
    ],
)
@pytest.mark.parametrize("resumes", [False, True])
def test_frozen_variants_that_cannot_work(old, tmp_path, flags, words, resumes):
    arguments = train_arguments(tmp_path / "run", **FROZEN | flags, resume=old if resumes else None)
    assert_refused(command(*arguments), "--frozenVariants", *words)
    assert not (tmp_path / "run").exists()


def test_a_factorizer_that_is_off_is_not_read_trained_or_packed(device_name, old, tmp_path):
    """So the run is the same whatever its rows hold."""
    zeroed = read_any(old)
    zeroed.model.weights["factorizer"][:] = 0
    write_checkpoint(tmp_path / "zeroed.ckpt", zeroed)
    flags = {"factorizer": "off", "device": device_name, "iterations": 3, "positionsPerIteration": 256}
    assert_warned(train(tmp_path / "a/run", resume=old, **flags), old, "factorizer", "--net")
    assert "factorizer" not in train(tmp_path / "b/run", resume=tmp_path / "zeroed.ckpt", **flags).err
    assert (tmp_path / "a/run/run.pnn").read_bytes() == (tmp_path / "b/run/run.pnn").read_bytes()
    assert results(tmp_path / "a/run")[0] == results(tmp_path / "b/run")[0] != []

    before, after = read_any(old).model, read_any(tmp_path / "a/run/run.ckpt").model
    for earlier, later in zip(before.floats, after.floats, strict=True):
        assert [name for name in earlier if np.array_equal(earlier[name], later[name])] == ["factorizer"]
    assert_same_tensors(load_packed(tmp_path / "a/run/run.ckpt").tensors, read_net(tmp_path / "a/run/run.pnn").tensors)


def test_a_run_without_the_factorizer_says_so_and_continues(old, tmp_path):
    (tmp_path / "run.yaml").write_text("factorizer: off\n")
    train(tmp_path / "run", config=tmp_path / "run.yaml", iterations=3)
    assert "Changing" not in train(tmp_path / "run", factorizer="off", iterations=1).out
    assert not read_any(tmp_path / "run/run.ckpt").model.weights["factorizer"].any()
    assert ["factorizer", "true", "false"] in section(
        command("compareRuns", old.parent, tmp_path / "run").out, "Settings"
    )
