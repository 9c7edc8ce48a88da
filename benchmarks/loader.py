"""The loader's rate and memory on the sample, and on sets of hard links to it that are 10 and 1000 times as large.

The links share their pages, so this measures the loader and not the disk.
"""

import multiprocessing
import os
import resource
import shutil
import tempfile
from pathlib import Path

from cudatrainer.cli.benchmark import CHECKOUT_SAMPLE
from cudatrainer.dataset.files import DataSet, list_data_files
from cudatrainer.device.cpu import CpuDevice
from cudatrainer.diagnostics.benchmark import loader_rate
from cudatrainer.settings import Settings, architecture_of
from cudatrainer.training.data import TrainingData

SECONDS = 5


def measure(folder: Path) -> str:
    settings, data = Settings(), DataSet([folder])
    topology = architecture_of(settings).topology
    with CpuDevice(1) as device:
        rate = loader_rate(TrainingData(settings, data, None), device, topology, settings.batch_size, 1, SECONDS)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    return f"{data.records:>13,} positions: {rate / 1e6:.2f} million accepted a second on one thread, peak {peak} MB"


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        originals = [Path(shutil.copy(path, scratch)) for path in list_data_files(CHECKOUT_SAMPLE)]
        for times in (1, 10, 1000):
            (folder := Path(scratch, str(times))).mkdir()
            for copy in range(times):
                for path in originals:
                    os.link(path, folder / f"{copy}-{path.name}")
            with multiprocessing.get_context("spawn").Pool(1) as process:  # for a peak of its own
                print(process.apply(measure, [folder]))


if __name__ == "__main__":
    main()
