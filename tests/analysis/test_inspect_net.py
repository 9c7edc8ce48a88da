import numpy as np
import pytest

from cudatrainer.analysis.diagnosis import Census, accumulator_bounds, error_section
from cudatrainer.analysis.net_values import CHUNK, transform
from cudatrainer.board.fen import parse_fens
from cudatrainer.dataset.features import make_examples
from cudatrainer.diagnostics import reference
from cudatrainer.formats.net_files import write_net
from cudatrainer.nets.evals import score_of
from cudatrainer.nets.presets import CAISSA_15
from tests.analysis.folders import section
from tests.formula_net import formula_net
from tests.support import SAMPLE, assert_refused, command, read_table, sample_examples


def inspect(net, folder, *arguments):
    write_net(folder / "net.pnn", net)
    return command("inspectNet", "--net", folder / "net.pnn", "--threads", 1, *arguments)


def test_the_census_matches_the_reference():
    net, examples = formula_net(64), sample_examples(CHUNK + 77)
    net["FT biases"][0, 0, 5] = 32700  # wraps in some positions
    wide = {name: net[name].astype(np.int64) for name in ("FT weights", "FT biases")}
    sums = reference.accumulate(net.architecture.topology, wide, examples)
    first, second = np.split(sums.astype(np.int16).clip(0, 255).astype(np.int64), 2, axis=2)
    products = first * second >> 9
    np.testing.assert_array_equal(np.concatenate([chunk.inputs for chunk in transform(net, examples)]), products)

    census = Census(net, examples)
    assert census.reach == (sums.min(), sums.max())
    assert census.live_groups == products.reshape(-1, 4).any(axis=1).sum()
    values = products.reshape(len(products), -1)
    for layer, found in zip(("L1", "L2"), census.hidden, strict=True):
        values = reference.weighted_sums(values, net[f"{layer} weights"], examples.output_buckets)
        values = (values + net[f"{layer} biases"][examples.output_buckets, 0] >> 6).clip(0, 127)
        highest = [values[examples.output_buckets == output_bucket].max(axis=0) for output_bucket in range(8)]
        np.testing.assert_array_equal(found.highest, np.array(highest) / 127)
    low, high = accumulator_bounds(net)
    assert low <= sums.min() and sums.max() <= high


def test_planted_faults_are_found(tmp_path):
    net = formula_net(64)
    net["L1 weights"][2, :, 3], net["L1 biases"][2, 0, 3] = 0, -5  # never fires
    net["L3 weights"][7, 9] = 0  # silences a neuron of L2
    net["L2 weights"][0, :4, :8] = -127
    net["FT weights"][0, :, 0], net["FT biases"][0, 0, 0] = 0, -1
    net["FT biases"][0, 0, 1] = 1530
    outcome = inspect(net, tmp_path, "--data", SAMPLE, "--maxPositions", 3000)
    assert (outcome.status, outcome.err) == (0, "")
    weights = {row[0]: row[1:] for row in section(outcome.out, "Weights")}
    assert weights["L2 weights"][:5] == ["4,096", "-1.9844", "+0.7812", "1.984", f"{32 / 4096:.2%}"]
    assert weights["L1 weights"][5] == f"{np.mean(net['L1 weights'] == 0):.2%}"
    assert weights["FT biases"][4] == f"{1 / 64:.2%}"
    assert section(outcome.out, "Dead") == [
        ["L1", "1 of 128", "0 0 1 0 0 0 0 0"],
        ["L2", "1 of 256", "0 0 0 0 0 0 0 1"],
    ]
    assert section(outcome.out, "Neurons on 3,000")[:2] == [
        ["FT", "1 of 64", "1 of 64"],
        ["FT pairs", "1 of 32", "0 of 32"],
    ]


def test_an_overflow_is_reported(tmp_path):
    net = formula_net(32)
    net["FT weights"][0, :, 3] = net["FT biases"][0, 0, 3] = 1100
    outcome = inspect(net, tmp_path, "--data", SAMPLE, "--maxPositions", 3000)
    assert "overflows" in outcome.err
    assert [row[2:] for row in section(outcome.out, "The int16")] == [["+36300", "-3533"]] * 2


def test_errors_by_output_bucket():
    examples = sample_examples(500)
    raw = reference.engine(formula_net(32), examples)
    rows = error_section(raw, examples, CAISSA_15).rows
    errors = (score_of(raw, CAISSA_15) - examples.targets)[examples.output_buckets == 3]
    assert rows[4] == ["3", "14-17", str(len(errors)), f"{np.linalg.norm(errors) / len(errors) ** 0.5:.6f}"]


def test_a_real_net_scores_as_in_its_validation(runs):
    folder = runs / "fast"
    outcomes = [
        command("inspectNet", "--net", folder / name, "--data", SAMPLE, "--maxPositions", "5K")
        for name in ("fast.pnn", "fast.ckpt")
    ]
    assert outcomes[0] == outcomes[1]
    # Validation has only 512 positions, and scored the weights of an iteration earlier.
    validation = float(read_table(folder / "fast-progress.tsv")[-1]["val_rmse"])
    assert float(section(outcomes[0].out, "RMSE")[-1][-1]) == pytest.approx(validation, abs=0.02)


def test_a_board_shows_the_weight_that_a_position_uses():
    pytest.importorskip("matplotlib")
    from cudatrainer.analysis.weight_boards import board_weights, boards_figure, possible_squares

    net = formula_net(32)
    net["FT weights"][:] = 0
    net["FT weights"][0, make_examples(parse_fens(["k7/8/8/2r5/8/8/7P/6K1 w"]), CAISSA_15).features[0, 0, :4], 7] = 255
    # The king on g1 mirrors the files: a pawn on a2, the king on b1, their rook on f5 and their king on h8.
    assert np.argwhere(board_weights(net, 1)[7] == 1).tolist() == [[0, 1, 0], [5, 0, 1], [9, 4, 5], [11, 7, 7]]
    assert "neuron 7" in [text.get_text() for text in boards_figure(net, "net", 1, None).axes[0].texts[:9]]
    possible = np.concatenate([possible_squares(squares).ravel() for squares in CAISSA_15.topology.ft.king_squares])
    features = sample_examples(20000).features
    assert possible[features[features < len(possible)]].all()


def test_the_picture(tmp_path):
    pytest.importorskip("matplotlib")
    outcome = inspect(formula_net(32), tmp_path, "--out", tmp_path / "b.svg", "--neurons", "31,4", "--bucket", 7)
    picture = (tmp_path / "b.svg").read_text()
    assert outcome.out.startswith("Weights")
    assert picture.count(">neuron ") == 2 and "neuron 31" in picture and "d2 or, mirrored, e2" in picture
    assert_refused(inspect(formula_net(32), tmp_path, "--out", tmp_path / "c.png", "--neurons", 32), "0 to 31")


def test_bad_requests(tmp_path):
    net = formula_net(32)
    assert_refused(inspect(net, tmp_path, "--bucket", 0), "--out")
    assert_refused(inspect(net, tmp_path, "--bucket", 32), "0 to 31")
    assert_refused(inspect(net, tmp_path, "--out", tmp_path / "net.pnn"), "net.pnn", "input")
    assert_refused(inspect(net, tmp_path, "--data", tmp_path), "no .dat or .bin")
    assert_refused(command("inspectNet", "--net", SAMPLE / "README.md"), "README.md", ".pnn")
