"""The processes that train one net together (docs/ranks.md). Each owns a slice of the accumulator's pairs.

Every method of `Ranks` is collective: all ranks call it, in the same order, from their main thread.
"""

import os
import sys
from collections.abc import Iterable
from typing import TypeVar

from cudatrainer.errors import TrainerError
from cudatrainer.support.log import log
from kernels.buffers import Buffer

T = TypeVar("T")

# As Open MPI, MPICH and Slurm tell a process. Slurm's own count matters only with PMIx, which gives none.
SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE")


class Ranks:
    """A process on its own. `MpiRanks` is one of several."""

    rank, count = 0, 1
    local_rank = 0  # among those on this machine
    cores: int | None = None  # this rank's share of them, if it has to share

    @property
    def leads(self) -> bool:
        """The leader alone prints, and reads and writes the run's folder."""
        return self.rank == 0

    def share(self, value: T | None) -> T:
        """The leader's value."""
        assert value is not None
        return value

    def add_up(self, buffer: Buffer) -> None:
        """Overwrites the buffer with the sum of every rank's."""

    def from_all(self, value: T) -> list[T]:
        return [value]

    def collect(self, value: T) -> list[T]:
        """Every rank's value for the leader, and nothing for the others."""
        return [value]

    def deal(self, values: Iterable[T]) -> T:
        """The leader gives a value for each rank, and each gets its own."""
        return next(iter(values))

    def fail(self, message: str) -> None:
        """Prints why the run ends. The other ranks need not call it: they are ended if they do not."""
        print(message, file=sys.stderr)


ALONE = Ranks()


def launched_ranks() -> int:
    names = SIZE_VARIABLES + ("SLURM_STEP_NUM_TASKS",) * ("PMIX_RANK" in os.environ)
    return next((int(size) for name in names if (size := os.environ.get(name, "")).isdecimal()), 1)


def join_world() -> Ranks:
    """MPI is imported only if a launcher has started several processes."""
    if (count := launched_ranks()) == 1:
        return ALONE
    from importlib.metadata import distributions  # slow to import, and every command loads this module

    if "OMPI_COMM_WORLD_SIZE" in os.environ and any(distributions(name="mpich")):
        os.environ.setdefault("MPI4PY_LIBMPI", "libmpi.so.40")  # Open MPI's; mpi4py would prefer the tests' MPICH
    try:
        from cudatrainer.support.mpi import MpiRanks
    except (ImportError, RuntimeError) as error:
        raise TrainerError(
            f"started as one of {count} MPI ranks, but mpi4py is unusable ({str(error).splitlines()[0]}); "
            "install the extra cudatrainer[mpi], or name your MPI's library in MPI4PY_LIBMPI"
        ) from error
    ranks = MpiRanks()
    if ranks.count != count:
        raise TrainerError(
            f"started as one of {count} MPI ranks, but mpi4py sees {ranks.count}: it has loaded another MPI than the "
            "launcher's; name the right library in MPI4PY_LIBMPI"
        )
    log.disabled = not ranks.leads  # all ranks would warn of the same things
    return ranks
