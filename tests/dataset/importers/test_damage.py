import bz2
import gzip
import lzma
import os
import random
import subprocess
import sys
import zlib

import pytest

pytest.importorskip("chess", reason="python-chess is not installed; the extra pgn has it")

from cudatrainer.dataset.importers import viriformat
from cudatrainer.dataset.importers.catalogue import FORMATS
from tests.dataset.importers import writers
from tests.dataset.importers.converting import attempt, convert
from tests.dataset.importers.games import expected_row, plies_of, random_games
from tests.dataset.importers.writers import WRITERS
from tests.support import ROOT, assert_refused

GAMES = random_games(3, 6, plies=40)


def zstandard():
    return pytest.importorskip("zstandard", reason="zstandard is not installed; the extra test has it")


COMPRESSORS = {
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda data: zstandard().ZstdCompressor(write_checksum=True).compress(data),
}


def rows_of(games, name=""):
    return [expected_row(ply, has_state=name != "bullet") for ply in plies_of(games)]


@pytest.mark.slow
def test_mutated_files_give_valid_records_and_stay_within_bounds():
    # Bounds checks are chosen when numba is imported. Unoptimised code compiles sooner and checks the same.
    environment = os.environ | {"NUMBA_BOUNDSCHECK": "1", "NUMBA_OPT": "0"}
    arguments = [sys.executable, "-m", "tests.dataset.importers.mutate", "500"]
    process = subprocess.run(arguments, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=600)
    assert process.returncode == 0, process.stderr
    counts = {name: list(map(int, numbers)) for name, *numbers in map(str.split, process.stdout.splitlines())}
    assert counts.keys() == FORMATS.keys()
    for with_positions, with_reports, files in counts.values():
        assert with_positions > files / 4 and with_reports > files / 4


@pytest.mark.parametrize("name", FORMATS)
def test_half_a_download_gives_its_whole_positions_and_a_warning(tmp_path, name):
    content, rows = WRITERS[name](GAMES), rows_of(GAMES, name)
    converted = convert(tmp_path, content[: len(WRITERS[name](GAMES[:5])) + 21], "--keepAll")
    assert converted.rows == rows[: len(plies_of(GAMES[:5]))]
    assert len(converted.warnings) == 1 and "input.bin" in converted.warnings[0]


@pytest.mark.parametrize("name", ["binpack", "bullet", "pgn"])
@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_compressed_files_are_read_through_all_their_members(tmp_path, name, suffix):
    content = WRITERS[name](GAMES)
    packed = COMPRESSORS[suffix](content[:100]) + COMPRESSORS[suffix](content[100:])
    converted = convert(tmp_path, packed, "--keepAll")
    assert (converted.rows, converted.warnings) == (rows_of(GAMES, name), [])


@pytest.mark.parametrize("suffix", [".gz", ".zst"])
def test_a_cut_stream_does_not_yield_half_a_score(tmp_path, suffix):
    packer = zlib.compressobj(wbits=31) if suffix == ".gz" else zstandard().ZstdCompressor().compressobj()
    packed = packer.compress(WRITERS["caissa-text"](GAMES) + b"8/2p5/3k4/8/8/8/3RK3/8 w - - 0 9 [1.0] 12")
    packed += packer.flush(zlib.Z_SYNC_FLUSH if suffix == ".gz" else zstandard().COMPRESSOBJ_FLUSH_BLOCK)
    converted = convert(tmp_path, packed, "--keepAll", name=f"input{suffix}")
    assert converted.rows == rows_of(GAMES)
    assert len(converted.warnings) == 1 and "cut short" in converted.warnings[0]


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_a_wrong_checksum_is_refused(tmp_path, suffix):
    packed = bytearray(COMPRESSORS[suffix](WRITERS["marlin"](GAMES)))
    packed[-2] ^= 1
    assert_refused(attempt(tmp_path, bytes(packed), name=f"input{suffix}"), "cannot decompress")
    assert not (tmp_path / "out.dat").exists()


def test_a_board_that_starts_like_gzip_is_still_a_board(tmp_path):
    convert(tmp_path, "4k3/8/8/8/8/3P4/PP1P3P/RNBQK3 w - - 0 20 [1.0] 5")
    record = (tmp_path / "out.dat").read_bytes()
    assert record.startswith(b"\x1f\x8b\x08")
    assert len(convert(tmp_path, record).rows) == 1


@pytest.mark.parametrize("name", ["caissa", "bullet", "marlin", "bin"])
def test_a_bad_record_is_named_and_skipped(tmp_path, name):
    content, size = bytearray(WRITERS[name](GAMES)), 40 if name == "bin" else 32
    content[7 * size : 8 * size] = b"\xff" * size
    converted, rows = convert(tmp_path, bytes(content), "--keepAll"), rows_of(GAMES, name)
    assert converted.rows == rows[:7] + rows[8:]
    assert len(converted.warnings) == 1 and "record 7:" in converted.warnings[0]


@pytest.mark.parametrize(
    ("at", "damage"),
    [(0, b"XXXX"), (4, b"\xff\xff\xff\xff"), (4, b"\0\0\1\0"), (4, b"\x09\0\0\0"), (8, bytes(8)), (40, b"\xff\xff")],
)
def test_a_bad_chunk_costs_only_itself(tmp_path, at, damage):
    first, second, third = (writers.binpack(GAMES[k : k + 2]) for k in (0, 2, 4))
    converted = convert(tmp_path, first + second[:at] + damage + second[at + len(damage) :] + third, "--keepAll")
    assert converted.rows == rows_of(GAMES[:2] + GAMES[4:])
    assert len(converted.warnings) == 1 and f"byte {len(first)}: " in converted.warnings[0]


@pytest.mark.parametrize(("at", "damage"), [(0, b"\xff" * 8), (32, b"\x1b\x07"), (32, b"x")])
def test_a_bad_game_costs_only_itself(tmp_path, at, damage):
    before, game, after = WRITERS["viri"](GAMES[:2]), writers.viri(GAMES[2]), WRITERS["viri"](GAMES[3:])
    converted = convert(tmp_path, before + game[:at] + damage + game[at + 2 :] + after, "--keepAll")
    assert converted.rows == rows_of(GAMES[:2] + GAMES[3:])
    assert len(converted.warnings) == 1 and f"byte {len(before)}: " in converted.warnings[0]


def test_an_endless_game_is_skipped(tmp_path):
    knight_moves = b"".join((a | b << 6).to_bytes(4, "little") for a, b in [(6, 21), (62, 45), (21, 6), (45, 62)])
    endless = writers.marlin(GAMES[0][0]) + knight_moves * (viriformat.MAX_MOVES // 2) + bytes(4)
    converted = convert(tmp_path, endless + WRITERS["viri"](GAMES), "--keepAll", "--format", "viri")
    assert converted.rows == rows_of(GAMES)
    assert len(converted.warnings) == 1 and "over 65536 plies" in converted.warnings[0]


@pytest.mark.parametrize("name", [name for name in FORMATS if name != "marlin"])
def test_the_wrong_format_is_refused_and_the_old_output_stays(tmp_path, name):
    (tmp_path / "out.dat").write_bytes(old := WRITERS["caissa"](GAMES[:1]))
    assert_refused(attempt(tmp_path, WRITERS["marlin"](GAMES), "--format", name), "input.bin")
    assert (tmp_path / "out.dat").read_bytes() == old
    assert sorted(path.name for path in tmp_path.iterdir()) == ["input.bin", "out.dat"]


@pytest.mark.parametrize(
    "content",
    [random.Random(0).randbytes(6400), bytes(6400), b"Some notes\n", writers.viri(GAMES[0])[:40]],
    ids=["noise", "zeros", "prose", "stub"],
)
def test_unknown_content_is_not_guessed(tmp_path, content):
    assert_refused(attempt(tmp_path, content), "input.bin", "--format")


def test_content_that_fits_two_formats_is_not_guessed(tmp_path):
    # As marlinformat, the score reads as "no en passant" and the king squares as a move number and a score.
    both = b"".join(writers.bullet(ply._replace(score=64)) for ply in plies_of(GAMES) if ply.board.turn)
    assert_refused(attempt(tmp_path, both), "bullet", "marlin", "--format")
    assert {row.split("\t")[1] for row in convert(tmp_path, both, "--format", "bulletformat").rows} == {"64"}


def test_other_archives_are_named(tmp_path):
    assert_refused(attempt(tmp_path, b"PK\3\4" + WRITERS["pgn"](GAMES)), "zip", "unpack")
