"""Files that other programs wrote."""

import numpy as np
import pytest

from cudatrainer.dataset.importers.detect import detect
from cudatrainer.dataset.importers.readers import read_entries
from cudatrainer.dataset.importers.source import Source
from cudatrainer.dataset.importers.tally import Tally
from tests.dataset.importers.converting import convert
from tests.support import GOLDEN, SHARED, read_table

FOREIGN = SHARED / "foreign"
# The format, the number of records, the sum and range of scores, and the losses, draws and wins, as stored.
TOTALS = {
    "batch.bf": ("bullet", 16_273, 177_505, -2000, 2000, [5188, 6005, 5080]),
    "test-vf.bin": ("viri", 1093, 497_008, -591, 32387, [0, 402, 691]),
    "small.binpack": ("binpack", 434_921, 413_711_924, -26624, 32002, [133_642, 167_663, 133_616]),
    "ep1.binpack": ("binpack", 3, -167, -220, 254, [0, 3, 0]),
    "converted-2000.bin": ("bin", 2000, 1_969_715, -26624, 32002, [537, 930, 533]),
    "converted-2000.plain": ("plain", 2000, 1_969_715, -26624, 32002, [537, 930, 533]),
}


def fen_of(entry):
    chess = pytest.importorskip("chess", reason="python-chess is not installed; the extra pgn has it")
    board = chess.BaseBoard.empty()
    for square in chess.SquareSet(int(entry["occupied"]) % 2**64):
        ones, twos, fours, black = (int(entry[plane]) >> square & 1 for plane in ("ones", "twos", "fours", "black"))
        board.set_piece_at(square, chess.Piece(1 + ones + 2 * twos + 4 * fours, not black))
    black, file = entry["black_to_move"], entry["en_passant"]
    rights = "".join(letter for bit, letter in enumerate("KQkq") if entry["castling"] >> bit & 1) or "-"
    target = "abcdefgh"[file] + "63"[black] if file < 8 else "-"
    return f"{board.board_fen()} {'wb'[black]} {rights} {target} {entry['clock']} {abs(entry['fullmove'])}"


def with_rights_of_corner_rooks(fen):
    """The tables write KQkq for Chess960's rooks too, wherever they stand."""
    board, mover, rights, *rest = fen.split()
    ranks = board.split("/")
    corners = {"K": ranks[7][-1] == "R", "Q": ranks[7][0] == "R", "k": ranks[0][-1] == "r", "q": ranks[0][0] == "r"}
    return " ".join([board, mover, "".join(filter(corners.get, rights)) or "-", *rest])


@pytest.mark.skipif(not FOREIGN.is_dir(), reason="other projects' sample files are not shipped with this one")
@pytest.mark.parametrize("name", TOTALS)
def test_a_public_sample_matches_its_table_and_totals(name):
    source = Source(FOREIGN / name, [(FOREIGN / name).read_bytes()])
    format, tally = detect(source), Tally(source.path, "unit")
    entries = np.concatenate([block.copy() for block in read_entries(format, source, tally)])
    assert not tally.bad and not tally.is_cut
    sign = np.where(entries["black_to_move"] & (format.name != "viri"), -1, 1)
    scores, results = entries["score"] * sign, np.array([0, 1, -1])[entries["result"]] * sign
    totals = len(entries), scores.sum(), scores.min(), scores.max(), np.bincount(results + 1, minlength=3).tolist()
    assert (format.name, *totals) == TOTALS[name]

    results += format.name in ("bullet", "viri")
    rows = [{"fen": fen_of(e), "score": str(scores[k]), "result": str(results[k])} for k, e in enumerate(entries[:200])]
    table = read_table(FOREIGN / f"{name}.expected.tsv")
    assert rows == [row | {"fen": with_rights_of_corner_rooks(row["fen"])} for row in table]


def test_text_converts_to_exactly_the_records_that_caissa_makes(tmp_path):
    convert(tmp_path, (GOLDEN / "records.txt").read_bytes())
    ours, theirs = (
        sorted(np.fromfile(path, "V32").tolist()) for path in (tmp_path / "out.dat", GOLDEN / "records.dat")
    )
    assert len(ours) == 166 and ours == theirs
