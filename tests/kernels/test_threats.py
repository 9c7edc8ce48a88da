"""The threat lists and TI's kernels, on each device."""

import functools

import numpy as np
import pytest

from cudatrainer.board.fen import format_fen, parse_fens
from cudatrainer.board.records import as_fields
from cudatrainer.dataset.features import Labelling, make_examples
from cudatrainer.device.cpu import CpuDevice
from cudatrainer.diagnostics import reference, reference_inputs
from cudatrainer.diagnostics.checks import GRADIENT_LIMIT, UNUSUAL, check_catch_up, check_kernels
from cudatrainer.diagnostics.harness import Harness, lively_model, random_examples, small_architecture
from cudatrainer.nets.listed_rows import rows_by_table
from cudatrainer.nets.model import pack
from cudatrainer.nets.presets import PRESETS
from cudatrainer.training.scoring import Evaluator
from tests.kernels.listing import lists_on as listed_on
from tests.support import GOLDEN, assert_same_model, read_table, sample_examples, sample_records

THREATS = PRESETS["threats"].with_width(32)
TI = THREATS.listed[0]
SMALL = small_architecture(32, buckets=2, output_buckets=2, like=THREATS)
FULL_OF_QUEENS = [
    "k7/8/1QqQqQq1/1qQqQqQ1/1QqQqQq1/1qQqQqQ1/1QqQqQq1/7K w",
    "k7/8/1QQQQQQ1/1QQQQQQ1/1QQQQQQ1/1QQQQQQ1/1QQQQQQ1/7K b",
    "k7/3NN3/2NRRN2/1NBQQBN1/1nbqqbn1/2nrrn2/2pnnp2/3PP2K w",
    "QqQqQqQq/q6Q/Q6q/q2k3Q/Q3K2q/q2Q3Q/Q3q2q/qQqQqQqQ w",
]


def lists_on(device, examples):
    return listed_on(device, THREATS, examples)


def threats_of(features, topology):
    return rows_by_table(features, topology)[1].reshape(len(features), 2, -1)


def unfilled(lists):
    return [[sorted(rows[rows < TI.rows].tolist()) for rows in pair] for pair in lists]


@functools.cache
def reach(symbol, square):
    import chess

    board = chess.Board.empty()
    board.set_piece_at(square, chess.Piece.from_symbol(symbol))
    return [] if symbol in "Pp" and square // 8 in (0, 7) else sorted(board.attacks(square))


@functools.cache
def pairs_before(symbol, square):
    return sum(len(reach(symbol, lower)) for lower in range(square))


def by_python_chess(board):
    """As White sees it."""
    import chess

    board, rows = board.transform(chess.flip_horizontal) if board.king(True) % 8 > 3 else board, []
    kinds = {"p": ("pnr", 0), "n": ("pnbrq", 504), "b": ("pnbr", 3864), "r": ("pnbr", 8344), "q": ("pnbrq", 15512)}
    pieces = {square: piece.symbol() for square, piece in board.piece_map().items()}
    for source, attacker in pieces.items():
        victims, start = kinds.get(attacker.lower(), ("", 0))
        for target in board.attacks(source) & board.occupied:
            victim = pieces[target]
            counts_once = victim.lower() == attacker.lower() and victim + attacker not in ("PP", "pp")
            if (
                victim.lower() in victims
                and target in reach(attacker, source)
                and not (counts_once and source < target)
            ):
                slot = victims.index(victim.lower()) + len(victims) * victim.islower()
                pair = pairs_before(attacker, source) + reach(attacker, source).index(target)
                rows.append(30072 * attacker.islower() + start + pairs_before(attacker, 64) * slot + pair)
    return sorted(rows)


def of_both_sides(board):
    views = [by_python_chess(board), by_python_chess(board.mirror())]
    return views if board.turn else views[::-1]


def test_the_golden_lists(device):
    rows = read_table(GOLDEN / "threats.tsv")
    expected = [[[int(n) for n in row[side].split(",") if n] for side in ("us", "them")] for row in rows]
    examples = make_examples(parse_fens(row["fen"] for row in rows), THREATS)
    assert lists_on(device, examples) == expected
    assert unfilled(threats_of(examples.features, THREATS.topology)) == expected
    pieces = ([rows[rows < THREATS.topology.ft.rows] for rows in pair] for pair in examples.features)
    assert unfilled([reference_inputs.listed_rows(TI, each) for each in pair] for pair in pieces) == expected


def test_ten_thousand_positions_and_boards_full_of_queens_against_python_chess(device):
    chess = pytest.importorskip("chess")
    records = np.concatenate([sample_records(10_000), parse_fens(FULL_OF_QUEENS)])
    found = lists_on(device, make_examples(records, THREATS))
    assert found == [of_both_sides(chess.Board(format_fen(record))) for record in as_fields(records)]
    assert max(len(pair[0]) for pair in found) > 88


def test_a_board_without_pawns_is_turned_before_its_threats_are_found(device):
    chess = pytest.importorskip("chess")
    board = chess.Board("8/1k3r2/8/2B2n2/4K1bN/8/1Q6/8 b - - 0 1")
    found = lists_on(device, make_examples(parse_fens([board.fen()] * 40), THREATS, Labelling(symmetries=True)))
    flipped = [board, board.transform(chess.flip_vertical)]
    turned = [*flipped, *(each.transform(chess.flip_diagonal) for each in flipped)]
    assert set(map(str, found)) == {str(of_both_sides(each)) for each in turned} and len(set(map(str, found))) > 2


def repeated(fens, times, architecture):
    examples = make_examples(parse_fens(fens * times), architecture)
    return examples._replace(targets=np.random.default_rng(1).random(len(examples.targets), np.float32))


@pytest.mark.parametrize(
    ("width", "examples"),
    [
        (32, lambda net: sample_examples(1, architecture=net)),
        (96, lambda net: random_examples(net, 300)),
        (160, lambda net: repeated(FULL_OF_QUEENS[:1] * 30 + FULL_OF_QUEENS, 20, net)),  # many crowded rows
        (32, lambda net: make_examples(parse_fens(["4k3/8/8/3n4/8/8/3R4/4K3 w"] * 2000), net)),  # nothing cancels
    ],
    ids=["one position without threats", "a span and a half", "queens, in more than a band", "a sum beyond int32"],
)
def test_kernels_match_the_reference(device, width, examples):
    model = lively_model(SMALL.with_width(width))
    examples = examples(model.architecture)
    checks = list(check_kernels(Harness(device, model, [examples]), model, examples))
    assert [check for check in checks if not check.passed] == [] and "update_threats" in {c.kernel for c in checks}


def test_the_cpu_sums_long_pieces_of_rows():
    """Four tiles at once, in more than one task."""
    net, examples = pack(lively_model(SMALL.with_width(640))), sample_examples(300, architecture=SMALL)
    with CpuDevice(threads=2) as device:
        np.testing.assert_array_equal(Evaluator(device, net).raw_outputs(examples), reference.engine(net, examples))


def test_the_longest_lists_sum_the_most_extreme_weights(device):
    net, examples = pack(lively_model(SMALL)), repeated(FULL_OF_QUEENS, 1, SMALL)
    net["TI weights"][:] = np.resize([127, -128, 1, -1, 2], 32)
    lengths = (threats_of(examples.features, SMALL.topology) < TI.rows).sum(axis=2)
    net["FT biases"][:] -= lengths[0, 0] * net["TI weights"][0, 0].astype(np.int16)
    np.testing.assert_array_equal(Evaluator(device, net).raw_outputs(examples), reference.engine(net, examples))


def test_the_order_of_a_rows_entries_changes_no_bit(device):
    """Equal positions with other targets swap their slots, as a card's atomics may swap their places in a row."""
    model, examples = lively_model(SMALL), repeated(FULL_OF_QUEENS[2:], 40, SMALL)
    gradients = []
    for order in (np.arange(80), np.arange(80)[::-1]):
        harness = Harness(device, model, [examples.part(order)])
        harness.train(1)
        gradients.append(harness.first_gradients()["TI weights"])
    if device.is_host:  # it adds floats, in the slots' order
        assert reference.relative_error(*gradients) < 1e-6
    else:
        assert gradients[0].any() and (gradients[0] == gradients[1]).all()


def test_an_outlier_does_not_drown_the_other_rows(device):
    model, examples = lively_model(SMALL), sample_examples(300, architecture=SMALL)
    examples.targets[:] = reference.forward(model, examples).scores + 1e-3
    examples.targets[0] += 100
    harness = Harness(device, model, [examples])
    harness.train(1)
    expected = reference.backward(reference.forward(model, examples), examples).gradients["TI weights"][0]
    others = np.setdiff1d(np.arange(TI.rows), threats_of(examples.features[:1], SMALL.topology))
    assert (
        reference.relative_error(harness.first_gradients()["TI weights"][0, others], expected[others]) < GRADIENT_LIMIT
    )


def test_idle_rows_catch_up_with_the_bits_of_dense_steps(device):
    assert check_catch_up(device, 70 if device.is_host else 8, THREATS, UNUSUAL).error == 0


def test_steps_repeat(device):
    model, batches = lively_model(SMALL), [sample_examples(200, architecture=SMALL), random_examples(SMALL, 200)]
    harness, states = Harness(device, model, batches), []
    for _ in range(2):
        harness.network.load(model)
        harness.train(2)
        states.append(harness.network.read_model())
    assert_same_model(*states)
