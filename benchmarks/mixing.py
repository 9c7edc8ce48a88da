"""Training straight from a binpack, beside training from its converted and shuffled records.

The last sixth of the file's games is held out. The file should be small, since all of it is kept in memory.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

from cudatrainer import Settings, Trainer
from cudatrainer.dataset.convert import Job, convert
from cudatrainer.dataset.files import DataSet
from cudatrainer.dataset.importers import binpack
from cudatrainer.dataset.importers.entries import ENTRY
from cudatrainer.dataset.importers.normalise import Treatment, normalise
from cudatrainer.dataset.shuffle import Shuffle
from cudatrainer.support.log import log
from cudatrainer.training.data import TrainingData
from tests.dataset.importers.writers import chunk

BATCH, BATCHES, SEEDS = 1024, 100, range(8)
RECIPE = Settings(device="cpu", accumulator_size=128, lr=1e-3, ft_init=0.01, start_lambda=1, end_lambda=1).changed(
    batch_size=BATCH, positions_per_iteration=BATCH * BATCHES, iterations=3, validation_positions=32768
)


def _games(content: bytes) -> tuple[list[bytes], dict[bytes, int]]:
    """The chains of the first chunk, and by record the number of its chain."""
    data = np.frombuffer(content, np.uint8, int.from_bytes(content[4:8], "little"), binpack.HEADER_BYTES)
    entries, chains, numbers, at = np.empty(binpack.LONGEST_CHAIN, ENTRY), list[bytes](), dict[bytes, int](), 0
    while at < len(data):
        fault, end, count = binpack._decode_chains(data, at, entries)  # there is room for one chain only
        assert not fault
        records = normalise(entries[:count], Treatment(keep_all=True), np.zeros(1, np.int64))
        numbers |= dict.fromkeys(map(bytes, records), len(chains))
        chains.append(bytes(data[at:end]))
        at = end
    return chains, numbers


def _measure(data: Path, held_out: Path, seed: int, game_of: dict[bytes, int]) -> tuple[float, float]:
    """The different games in a batch, and the error."""
    settings = RECIPE.changed(name=f"{data}-{seed}", data=data, validation_data=held_out, seed=seed)
    records = TrainingData(settings, DataSet([data]), None).draw("variety", BATCH * BATCHES)
    games = [len({game_of[bytes(record)] for record in batch}) for batch in np.split(records, BATCHES)]
    with Trainer(settings, quiet=True) as trainer:
        return sum(games) / BATCHES, trainer.run().val_rmse


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, metavar="FILE.binpack")
    chains, game_of = _games(parser.parse_args().file.read_bytes())
    log.disabled = True  # so small a set gets warnings
    with tempfile.TemporaryDirectory() as scratch:
        direct, shuffled, held_out = (
            Path(scratch, name) for name in ("direct.binpack", "shuffled.dat", "rest.binpack")
        )
        direct.write_bytes(chunk(b"".join(chains[: 5 * len(chains) // 6])))
        held_out.write_bytes(chunk(b"".join(chains[5 * len(chains) // 6 :])))
        convert([direct], shuffled, Job(shuffle=Shuffle(seed=1, memory=1 << 30)))
        print(f"data\tgames in a batch of {BATCH}\theld-out RMSE\t(means and deviations over {len(SEEDS)} seeds)")
        for data in (direct, shuffled):
            games, errors = np.transpose([_measure(data, held_out, seed, game_of) for seed in SEEDS])
            print(f"{data.name}\t{games.mean():.1f} ± {games.std():.1f}\t{errors.mean():.5f} ± {errors.std():.5f}")


if __name__ == "__main__":
    main()
