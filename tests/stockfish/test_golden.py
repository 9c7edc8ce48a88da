"""Stockfish's nets against what its engines compute."""

import hashlib
import struct

import numpy as np
import pytest

from cudatrainer.board.fen import parse_fens
from cudatrainer.dataset.features import make_examples
from cudatrainer.diagnostics import reference
from cudatrainer.diagnostics.reference_inputs import listed_rows
from cudatrainer.formats.net_files import read_net, write_net
from cudatrainer.nets.presets import PRESETS
from cudatrainer.training.scoring import Evaluator
from kernels.inputs import ROW_ORDERS
from tests.kernels.listing import lists_on
from tests.stockfish.formula_nets import HEADERS, SHA256, formula_file
from tests.support import GOLDEN, eval_net, read_table


def golden(version):
    return read_table(GOLDEN / "stockfish" / f"{version}.tsv")


def raw_of(row):
    return int(row["psqt"]) + int(row["positional"])


def at_full_size(*quick):
    return [pytest.param(each, marks=() if each in quick else pytest.mark.slow) for each in SHA256]


@pytest.mark.parametrize("version", HEADERS)
def test_a_preset_has_its_engines_header(version):
    preset, (width, *header, _) = PRESETS[f"stockfish-{version}"], HEADERS[version]
    assert preset.width == width
    assert preset.layout.container.header(preset.topology).startswith(struct.pack("<II", *header))


@pytest.mark.parametrize("version", at_full_size("small", "19"))
def test_a_formula_net_is_recognised_evaluated_and_written_again(tmp_path, version):
    (path := tmp_path / "formula").write_bytes(formula_file(version))
    rows, net = golden(version), read_net(path)
    assert net.architecture == PRESETS[f"stockfish-{version}"]
    found = [[int(row[key]) for key in ("variant", "raw", "eval")] for row in eval_net(path)]
    assert found == [[int(row["bucket"]), raw_of(row), int(raw_of(row) / 16)] for row in rows]

    examples = make_examples(parse_fens(row["fen"] for row in rows), net.architecture)
    topology = net.architecture.topology
    psqt = reference.divided(reference.psqt_difference(topology, net.tensors, examples), 2)
    assert psqt.tolist() == [int(row["psqt"]) for row in rows]
    write_net(path, net)
    assert hashlib.sha256(path.read_bytes()).hexdigest() == SHA256[version]


@pytest.mark.cuda
@pytest.mark.parametrize("version", SHA256)
def test_cuda_evaluates_a_sample_of_the_rows(tmp_path, version):
    from cudatrainer.device.cuda import CudaDevice

    (path := tmp_path / "formula").write_bytes(formula_file(version))
    rows, net = golden(version)[::4], read_net(path)
    with CudaDevice(0, 1) as device:
        raw = Evaluator(device, net).raw_outputs(make_examples(parse_fens(r["fen"] for r in rows), net.architecture))
    assert raw.tolist() == list(map(raw_of, rows))


def features_in(rows, kind, first_row=0):
    cells = ([row[f"{kind}_{side}"].strip("-").split(",") for side in ("us", "them")] for row in rows)
    return [[[first_row + int(number) for number in cell if number] for cell in pair] for pair in cells]


@pytest.mark.parametrize("version", SHA256)
def test_the_pieces_have_stockfishs_rows(version):
    preset, rows = PRESETS[f"stockfish-{version}"], [row for row in golden(version) if row["piece_us"]]
    in_memory = ROW_ORDERS["HalfKAv2_hm"].rows_in_memory(preset.topology.ft)[0]
    in_the_file = {int(row): number for number, row in enumerate(in_memory)}
    features = make_examples(parse_fens(row["fen"] for row in rows), preset).features.tolist()
    padding = preset.topology.ft.padding
    found = [[sorted(in_the_file[row] for row in own if row != padding) for own in pair] for pair in features]
    assert found == features_in(rows, "piece") and len(rows) == 24


@pytest.mark.parametrize("version", ["18", "19"])
def test_the_threats_and_the_pawn_pairs_have_stockfishs_rows(device, version):
    preset, rows = PRESETS[f"stockfish-{version}"].with_width(32), [row for row in golden(version) if row["piece_us"]]
    topology, examples = preset.topology, make_examples(parse_fens(row["fen"] for row in rows), preset)
    kinds = list(zip(("threat", "pair"), preset.listed, topology.listed_starts, strict=False))
    by_table = [np.array(features_in(rows, kind, first), object) for kind, _, first in kinds]
    assert lists_on(device, preset, examples) == sum(by_table[1:], by_table[0]).tolist()
    pieces = [[own[own < topology.ft.rows] for own in pair] for pair in examples.features]
    for kind, table, _ in kinds:
        assert [[sorted(listed_rows(table, own)) for own in pair] for pair in pieces] == features_in(rows, kind)
    assert [table.rows for table in preset.listed] == {"18": [79856], "19": [59808, 4560]}[version]
