import gzip
import re
import shlex
import shutil
import subprocess
import sys

import numpy as np
import pytest

pytest.importorskip("chess", reason="python-chess is not installed; the extra pgn has it")

from cudatrainer.board.records import RECORD, as_fields
from cudatrainer.dataset.files import DataSet
from cudatrainer.dataset.filters import SkipRules, filter_and_shuffle
from cudatrainer.dataset.importers.catalogue import FORMATS
from cudatrainer.dataset.statistics import DistinctCounter
from cudatrainer.errors import TrainerError
from cudatrainer.support import progress
from tests.dataset.importers.converting import attempt, convert, dump
from tests.dataset.importers.games import plies_of, random_games, with_steady_scores
from tests.dataset.importers.writers import WRITERS
from tests.support import GOLDEN, ROOT, assert_refused, command, read_table, sample_records, train_arguments

GAMES = list(map(with_steady_scores, random_games(5, 6, plies=60)))
FEN = "r3k2r/8/8/3pP3/8/8/8/R3K2R w - - 3 40"


def saved(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(bytes(content))
    return path


def stats(*arguments, status=0):
    outcome = command("dataStats", *arguments)
    header, *rows = (line.split("\t") for line in outcome.out.splitlines())
    assert (outcome.status, header) == (status, ["topic", "item", "value", "share"])
    return {(topic, item): value for topic, item, value, _ in rows}


def test_help_does_not_wait_for_numba():
    names = "convertData plainTextToTrainingData pgnToTrainingData shuffleData dumpData dataStats"
    script = f"""
import contextlib, sys
from cudatrainer.cli import main
for name in {names.split()}:
    with contextlib.suppress(SystemExit):
        main([name, "--help"])
sys.exit("numba" in sys.modules)
"""
    process = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert (process.returncode, process.stdout.count("usage:")) == (0, 6), process.stderr


def test_a_folder_of_mixed_formats_becomes_one_file(tmp_path):
    for name, write in WRITERS.items():
        saved(tmp_path / "in" / name / "data.bin", write(GAMES))
    saved(tmp_path / "in" / "README.md", f"Lines look like this:\n\n{FEN} [1.0] 5\n".encode())
    saved(tmp_path / "in" / "log.txt", b"done\n")
    saved(tmp_path / "in" / "empty.pgn", b"")
    saved(tmp_path / "in" / ".hidden.bin", b"x")
    (tmp_path / "in" / "loop").symlink_to(tmp_path / "in")
    outcome = command("convertData", "--out", tmp_path / "new" / "all.dat", "--keepAll", tmp_path / "in")
    assert all(f"files of {format.title}: 1\n" in outcome.out for format in FORMATS.values())
    assert len(dump(tmp_path / "new" / "all.dat")) == len(FORMATS) * len(plies_of(GAMES))
    assert [line.split(":")[1].split("/")[-1] for line in outcome.err.splitlines()] == [
        "README.md",
        "empty.pgn",
        "log.txt",
    ]


def test_the_seed_decides_the_order(tmp_path):
    source, orders = saved(tmp_path / "in.binpack", WRITERS["binpack"](GAMES)), []
    for flags in ([], [], ["--seed", 1], ["--noShuffle"]):
        assert command("convertData", "--out", tmp_path / "out.dat", source, *flags).status == 0
        orders.append(tuple(dump(tmp_path / "out.dat")))
    assert orders[0] == orders[1] and len(set(orders)) == 3
    assert len({tuple(sorted(order)) for order in orders}) == 1


def test_scaling_rounds_away_from_zero_and_keeps_scores_and_placeholders_apart(tmp_path):
    text = "".join(f"{FEN} [1] {score}\n" for score in (1, -1, 100, 30000, -30000, 32002, -32768))
    rows = convert(tmp_path, text, "--scoreScale", "2.5", "--keepAll").rows
    assert [int(row.split("\t")[1]) for row in rows] == [3, -3, 250, 31999, -31999, 32002, -32767]


def test_the_fitted_scale_is_the_one_that_made_the_results(tmp_path):
    lines = []
    for score in range(-1000, 1001, 200):
        wins = round(200 / (1 + 10 ** (-0.4 * score / 400)))
        lines += [f"{FEN} [{int(k < wins)}] {score}\n" for k in range(200)]
    converted = convert(tmp_path, "".join(lines), "--scoreScale", "auto")
    scale = float(converted.report["score scale for Caissa's text"])
    assert scale == pytest.approx(0.4, rel=0.01)
    assert int(converted.rows[-1].split("\t")[1]) == round(1000 * scale)
    assert float(stats(tmp_path / "out.dat")["score scale", "fitted"]) == pytest.approx(1, rel=0.01)


@pytest.mark.parametrize("text", [f"{FEN} [1] 5\n{FEN} [0] 5\n", f"{FEN} [0.5] 90\n" * 200, f"{FEN} [1] 900\n" * 200])
def test_a_scale_that_the_data_does_not_settle_is_not_made_up(tmp_path, text):
    assert_refused(attempt(tmp_path, text, "--scoreScale", "auto"), "cannot fit")


@pytest.mark.parametrize(
    "flags", [["--scoreScale", "0"], ["--scoreScale", "nan"], ["--format", "x"], ["--memory", "2"]]
)
def test_bad_options_are_named(tmp_path, flags):
    assert_refused(attempt(tmp_path, f"{FEN} [1] 5", *flags), flags[0])


def test_nothing_to_write_is_an_error(tmp_path):
    assert_refused(attempt(tmp_path, ""), "input.bin")
    assert_refused(attempt(tmp_path, f"{FEN} [1] 32002"), "drop all 1", "--keepAll")
    assert_refused(command("convertData", "--out", tmp_path / "out.dat", tmp_path / "gone"), "gone", "No such file")
    assert not (tmp_path / "out.dat").exists()


@pytest.mark.parametrize("name", ["convertData", "shuffleData"])
def test_the_output_never_replaces_an_input(tmp_path, name):
    source = saved(tmp_path / "in" / "a.dat", sample_records(10))
    (tmp_path / "link").symlink_to(tmp_path / "in")
    for output, given in ((source, source), (source, source.parent), (tmp_path / "link" / "a.dat", source)):
        assert_refused(command(name, "--out", output, given), output, "input")
    assert_refused(command(name, "--out", tmp_path, source), tmp_path, "folder")
    assert source.read_bytes() == bytes(sample_records(10))


def test_caissas_spellings(tmp_path):
    texts = [saved(tmp_path / name, (GOLDEN / "records.txt").read_bytes()) for name in ("a.txt", "b")]
    assert command("plainTextToTrainingData", *texts).status == 0
    assert (
        sorted(dump(tmp_path / "a.txt.bin")) == sorted(dump(tmp_path / "b.bin")) == sorted(dump(GOLDEN / "records.dat"))
    )
    assert_refused(command("plainTextToTrainingData", texts[1], tmp_path / "b.bin"), "b.bin", "input")

    games = [saved(tmp_path / "games" / name, WRITERS["pgn"](GAMES)) for name in ("a.pgn", "b.pgn")]
    assert command("pgnToTrainingData", tmp_path / "games.dat", tmp_path / "games").status == 0
    assert sorted(dump(tmp_path / "games.dat")) == sorted(convert(tmp_path, games[0].read_bytes()).rows * 2)
    assert_refused(command("pgnToTrainingData", *games), "a.pgn", "would replace")


@pytest.mark.parametrize("name", [name for name, format in FORMATS.items() if format.is_text])
def test_the_trainer_names_a_text_format_and_a_command_that_works(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    saved(tmp_path / "my data" / "set.bin", WRITERS[name](GAMES))
    outcome = command(*train_arguments("run", data="my data", iterations=1))
    assert_refused(outcome, f"this is {FORMATS[name].title}")
    assert command(*shlex.split(outcome.err.split("bin/utils ")[1])).status == 0
    assert DataSet([tmp_path / "set-converted.dat"]).records > 100


@pytest.mark.parametrize(("file", "name", "words"), [("a.pgn.gz", "pgn", "PGN"), ("a.dat.gz", "caissa", "compressed")])
def test_a_folder_with_only_foreign_files_is_explained(tmp_path, file, name, words):
    saved(tmp_path / file, gzip.compress(WRITERS[name](GAMES)))
    with pytest.raises(TrainerError, match=f"this is {words}.*convertData --out .* {tmp_path}$"):
        DataSet([tmp_path])


def test_shuffle_data_merges_beyond_its_memory(tmp_path):
    records = sample_records(5000)
    saved(tmp_path / "in" / "a.dat", records[:1000])
    cut = saved(tmp_path / "b.bin", bytes(records[1000:]) + b"cut")
    outcome = command("shuffleData", "--out", tmp_path / "out.dat", "--memory", "16K", tmp_path / "in", cut)
    assert outcome.status == 0 and "partial record" in outcome.err
    merged, original = np.fromfile(tmp_path / "out.dat", "V32").tolist(), records.view("V32").ravel().tolist()
    assert merged != original and sorted(merged) == sorted(original)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["b.bin", "in", "out.dat"]


def test_shuffle_data_checks_for_room_before_it_starts(tmp_path, monkeypatch):
    source, usage = saved(tmp_path / "a.dat", sample_records(1000)), shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=50_000))
    assert_refused(command("shuffleData", "--out", tmp_path / "b.dat", "--memory", "16K", source), "needs 64,000")
    assert command("shuffleData", "--out", tmp_path / "b.dat", source).status == 0


def test_progress_has_a_rate_and_the_time_left_and_stays_off_stdout(monkeypatch):
    assert progress.describe("Reading", 10**7, 4 * 10**7, "bytes", 25) == "Reading: 25%, 0.40 MB/s, 0:01:15 left"
    monkeypatch.setattr(progress, "LOG_SECONDS", 0)
    outcome = command("dataStats", GOLDEN / "records.dat")
    assert "Checking: 100%" in outcome.err and "Checking" not in outcome.out


def test_dump_data_prints_caissas_table():
    lines = (GOLDEN / "records.tsv").read_text().splitlines(keepends=True)
    assert command("dumpData", GOLDEN / "records.dat") == (0, "".join(lines), "")
    assert command("dumpData", GOLDEN / "records.dat", "--limit", 3).out == "".join(lines[:4])


@pytest.mark.parametrize("name", ["dumpData", "dataStats"])
def test_invalid_records_are_named_by_file_and_index(tmp_path, name):
    records = as_fields(sample_records(5000))
    records["result"][4500] = 7
    outcome = command(name, saved(tmp_path / "a.dat", records))
    assert outcome.status == 1 and re.search("a.dat, record 4500: .*result", outcome.err)


def test_data_stats_counts_what_the_golden_tables_hold(tmp_path):
    rows, found = read_table(GOLDEN / "records.tsv"), stats(GOLDEN / "records.dat")
    for code, name in enumerate(["draw", "White wins", "Black wins"]):
        assert int(found["result", name]) == sum(row["result"] == str(code) for row in rows)
    assert int(found["score magnitude", "100 to 199"]) == sum(100 <= abs(int(row["score"])) < 200 for row in rows)
    pieces = [sum(map(str.isalpha, row["fen"].split()[0])) for row in rows]
    assert [int(found["pieces", str(n)]) for n in range(2, 33)] == [pieces.count(n) for n in range(2, 33)]
    assert int(found["variant", "3"]) == sum(14 <= n <= 17 for n in pieces)

    convert(tmp_path, "8/8/1k6/p7/P7/8/8/6K1 w - - 0 50 [1] 5")
    buckets = {item for (topic, item), n in stats(tmp_path / "out.dat").items() if topic == "king bucket" and int(n)}
    assert buckets == {"1", "9"}


@pytest.mark.parametrize("flags", [[], ["--decisiveSkip"], ["--hmcSkipFrom20"]])
def test_data_stats_predicts_what_the_trainer_keeps(tmp_path, flags):
    records = sample_records(40_000)
    found = stats(saved(tmp_path / "a.dat", records), *flags)
    kept, _ = filter_and_shuffle(records, SkipRules.of("--decisiveSkip" in flags, "--hmcSkipFrom20" in flags), 1)
    assert int(found["skip rule", "kept"]) == pytest.approx(len(kept), abs=400)  # 4 standard deviations at most
    assert (found["skip rule", "decisive"] != "0") == ("--decisiveSkip" in flags)


def test_the_piece_count_target_changes_only_its_own_rule(tmp_path):
    path = saved(tmp_path / "a.dat", sample_records(5000))
    plain, aimed = stats(path), stats(path, "--pieceCountTarget")
    assert {item for topic, item in plain if plain[topic, item] != aimed[topic, item]} == {"piece count", "kept"}


def test_duplicates_are_positions_whatever_their_labels(tmp_path):
    records = np.fromfile(GOLDEN / "records.dat", RECORD)
    repeats = records[:34].copy()
    repeats["score"], repeats["fullmove"] = 1, 99
    found = stats(saved(tmp_path / "a.dat", records), saved(tmp_path / "b.dat", repeats))
    assert found["duplicates", "counted"] == "34"


def test_duplicates_beyond_the_memory_limit_are_estimated():
    counter, hashes = DistinctCounter(4096), np.random.default_rng(1).integers(2**64, size=100_000, dtype=np.uint64)
    for part in np.split(np.tile(hashes, 3), 100):
        counter.add(part)
    assert counter.halvings == 5 and counter.count() == pytest.approx(100_000, rel=0.07)  # 4 standard deviations


@pytest.mark.parametrize("flags", [[], ["--sample", 100]])
def test_data_stats_tells_game_order_from_shuffled(tmp_path, flags):
    convert(tmp_path, WRITERS["viri"](GAMES))
    found = stats(tmp_path / "out.dat", *flags)
    assert (found["order", "looks shuffled"], found["order", "in game order"]) == ("no", str(tmp_path / "out.dat"))
    assert stats(GOLDEN / "records.dat", *flags)["order", "looks shuffled"] == "yes"


@pytest.mark.parametrize("size", [1, 1000, 2999, 5000])
def test_a_sample_has_its_size_and_repeats_no_record(tmp_path, size):
    records = np.unique(sample_records(4000)[:, 0], return_index=True)[1][:3000]
    parts = np.split(sample_records(4000)[records], [701])
    found = stats(*(saved(tmp_path / f"{k}.dat", part) for k, part in enumerate(parts)), "--sample", size)
    assert (found["records", "valid"], found["duplicates", "counted"]) == (str(min(size, 3000)), "0")
