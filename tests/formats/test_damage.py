"""Seeded truncations and bit flips, dense at both ends of each file, where its structure is."""

import os
import random
import tracemalloc

import pytest

from cudatrainer.errors import TrainerError
from cudatrainer.formats.exchange import read_any
from cudatrainer.formats.net_files import read_net, write_net
from cudatrainer.nets.containers.sizes import file_size
from tests.formula_net import formula_net
from tests.support import assert_refused, caissa, command

EDGE = 64


def places(files, name):
    size, chance = (files / name).stat().st_size, random.Random(name)
    trailer_at = (files / "caissa-1.ckpt").stat().st_size
    chosen = {*range(EDGE), *range(size - EDGE // 4, size), *chance.sample(range(size), 30)}
    if name == "trailer-1.ckpt":
        chosen |= {*range(trailer_at - 4, trailer_at + 20), *chance.sample(range(trailer_at, size), 30)}
    return sorted(chosen, reverse=True)


def refusal(path):
    try:
        read_any(path)
    except TrainerError as error:
        assert str(error).startswith(str(path)) and "\n" not in str(error)
        return str(error)
    return None


@pytest.mark.parametrize(
    "name", ["net-15.pnn", "caissa-1.ckpt", "trailer-1.ckpt", "circle-1.ckpt", "circle-1.ckpt.json"]
)
def test_every_truncation_is_refused(files, name):
    accepted = []
    for size in places(files, name):
        os.truncate(files / name, size)
        if not refusal(files / name.removesuffix(".json")):
            accepted.append(size)
    # Cut exactly at its trailer, a checkpoint is a valid file of Caissa's.
    assert accepted == ([(files / "caissa-1.ckpt").stat().st_size] if name == "trailer-1.ckpt" else [])


def flips(files, name):
    """Leaves one bit of the file flipped at a time."""
    chance = random.Random(1)
    with open(files / name, "r+b", buffering=0) as file:
        for place in places(files, name):
            (byte,) = os.pread(file.fileno(), 1, place)
            os.pwrite(file.fileno(), bytes([byte ^ 1 << chance.randrange(8)]), place)
            yield place
            os.pwrite(file.fileno(), bytes([byte]), place)


@pytest.mark.parametrize("name", ["trailer-1.ckpt", "circle-1.ckpt", "circle-1.ckpt.json"])
def test_every_flip_under_a_checksum_is_refused(files, name):
    assert [place for place in flips(files, name) if not refusal(files / name.removesuffix(".json"))] == []
    assert not refusal(files / name.removesuffix(".json"))


@pytest.mark.parametrize("name", ["net-15.pnn", "caissa-1.ckpt", "circle-1.ckpt"])
@pytest.mark.slow
def test_flips_without_a_checksum_neither_crash_nor_allocate_wildly(files, name):
    (files / "circle-1.ckpt.json").unlink()
    tracemalloc.start()
    try:
        refused = [place for place in flips(files, name) if refusal(files / name)]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert {0, 1, 5, 6, 7} <= set(refused)
    assert peak < 3 * (files / "caissa-1.ckpt").stat().st_size


@pytest.mark.parametrize("offset", [16, 40], ids=["positions", "steps"])
def test_a_counter_that_would_overflow_in_a_run_is_refused(files, offset):
    with open(files / "caissa-1.ckpt", "r+b") as file:
        os.pwrite(file.fileno(), b"\xff" * 8, offset)
    assert "impossible" in refusal(files / "caissa-1.ckpt")


def test_a_net_cut_to_the_size_of_a_narrower_one_shows_in_its_padding(tmp_path):
    write_net(tmp_path / "cut.pnn", formula_net(64))
    os.truncate(tmp_path / "cut.pnn", file_size(caissa(32)))
    with pytest.raises(TrainerError, match="padding"):
        read_net(tmp_path / "cut.pnn")


def test_inspect_checkpoint_verifies(files):
    with open(files / "trailer-1.ckpt", "r+b") as file:
        os.pwrite(file.fileno(), b"x", 10000)
    outcome = command("inspectCheckpoint", files / "trailer-1.ckpt")
    assert_refused(outcome, "trailer-1.ckpt", "checksum")
    assert outcome.out == ""
