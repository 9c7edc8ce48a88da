"""How much of generateData's processor time is the engine's, and relabelData's speed beside validation's."""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

from benchmarks.verdicts import Row, print_rows
from cudatrainer.board.records import as_words
from cudatrainer.dataset.exporters.output import Output
from cudatrainer.dataset.features import make_examples
from cudatrainer.dataset.importers.input_files import identify, list_files
from cudatrainer.device import open_device
from cudatrainer.diagnostics.benchmark import median_milliseconds
from cudatrainer.diagnostics.harness import Harness, lively_model
from cudatrainer.experiments.relabel import Relabeller, Relabelling
from cudatrainer.formats.net_files import write_net
from cudatrainer.nets.model import pack
from cudatrainer.nets.presets import PRESETS
from cudatrainer.training.validation import Validation

SAMPLE = Path(__file__).parent.parent / "data" / "trainingData" / "selfplay-1.dat"
COPIES, ROUNDS, GAMES = 16, 3, 200


def _watched(*arguments: object) -> tuple[dict[psutil.Process, tuple[str, float]], int]:
    """Runs a command. Gives the program and the processor seconds of each of its processes, and its own peak bytes."""
    command = psutil.Popen([sys.executable, "-m", "cudatrainer", *map(str, arguments)], stdout=subprocess.DEVNULL)
    seconds, peak = {}, 0
    while command.poll() is None:
        with suppress(psutil.Error):
            peak = max(peak, command.memory_info().rss)
            for process in (command, *command.children(recursive=True)):
                seconds[process] = process.name(), sum(process.cpu_times()[:2])
        time.sleep(0.1)
    assert not command.returncode
    return seconds, peak


def engine_share(engine: Path, folder: Path) -> Row:
    seconds = _watched("generateData", "--engine", engine, "--games", GAMES, "--out", folder / "games.vf")[0].values()
    share = sum(own for name, own in seconds if name == engine.name) / sum(own for _, own in seconds)
    return Row("the engine's share of the processor, at 5,000 nodes", [share], 0.85, "{:.0%}", f"{GAMES} games")


def relabelling(preset: str, data: Path, folder: Path) -> Row:
    model, records = lively_model(PRESETS[preset]), as_words(np.fromfile(SAMPLE, np.uint8))
    examples, rates = make_examples(records, model.architecture), []
    with open_device("auto")[0] as device:
        validation = Validation(Harness(device, model, [examples.part(slice(1024))]).network, examples)

        def validate() -> None:
            validation.begin()
            validation.result()

        for _ in range(ROUNDS + 1):  # the first compiles
            relabeller = Relabeller(device, pack(model), Output(folder / "out.dat", None), Relabelling(factor=1))
            began = time.perf_counter()
            positions = relabeller.run(identify(list_files([data]), None)).counts["positions read"]
            rates.append(
                (positions / (time.perf_counter() - began), 1e3 * len(records) / median_milliseconds(validate, 1))
            )
    details = "{:,.0f} positions/s against {:,.0f}".format(*np.median(rates[1:], axis=0))
    return Row(f"relabelling against validation: {preset}", [a / b for a, b in rates[1:]], 0.8, "{:.0%}", details)


def relabelling_memory(data: Path, folder: Path) -> Row:
    write_net(net := folder / "net.nnue", pack(lively_model(PRESETS["stockfish-small"])))
    (larger := folder / "larger.dat").write_bytes(8 * data.read_bytes())
    flags = "relabelData", "--net", net, "--factor", 1, "--out", folder / "out.dat"
    small, large = [_watched(*flags, each)[1] for each in (data, data, larger)][1:]  # the first compiles
    details = f"{large >> 20} MiB against {small >> 20}"
    return Row("relabelling's memory on eight times the data", [large / small], None, details=details)


def rows(engine: Path, folder: Path) -> Iterator[Row]:
    yield engine_share(engine, folder)
    (data := folder / "data.dat").write_bytes(COPIES * SAMPLE.read_bytes())
    yield from (relabelling(preset, data, folder) for preset in ("stockfish-15.1", "caissa-15", "stockfish-19"))
    yield relabelling_memory(data, folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", type=Path, default="/usr/games/stockfish", help="(default: %(default)s)")
    with tempfile.TemporaryDirectory() as folder:
        print_rows(rows(parser.parse_args().engine, Path(folder)))


if __name__ == "__main__":
    main()
