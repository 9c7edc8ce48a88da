"""What the trainer tells its listeners."""

from dataclasses import dataclass
from typing import NamedTuple, Self


class ValidationErrors(NamedTuple):
    """Each is an RMSE."""

    packed: float
    float_subset: float
    packed_subset: float
    milliseconds: float


@dataclass(frozen=True, kw_only=True)
class Iteration:
    """One that has ended."""

    number: int  # within this call of `Trainer.run` and this stage, from 0
    is_last: bool  # by --iterations or --stopAt; a signal may end the run sooner
    size: int  # in positions
    positions: int  # of the whole run, with this iteration's
    elapsed_s: float  # by the leading rank's clock, so that all ranks decide alike
    learning_rate: float
    score_weight: float  # lambda
    train_rmse: float
    validation: ValidationErrors  # of the net as the iteration found it
    train_ms: float
    device_ms: float
    loader_ms: float
    passes: int  # over the data, within this call

    def milestone(self, interval: int) -> int | None:
        """The highest multiple of `interval` that it reached, if any."""
        milestone = self.positions - self.positions % interval
        return milestone if milestone > self.positions - self.size else None


class Record(NamedTuple):
    """An iteration for the public API: the columns of the progress table, and then the stage."""

    iteration: int
    positions: int
    elapsed_s: float
    learning_rate: float
    lambda_: float
    train_rmse: float
    val_rmse: float
    val_float_subset_rmse: float
    val_pnn_subset_rmse: float
    train_ms: float
    gpu_ms: float
    loader_ms: float
    validation_ms: float
    stage: int  # from 1

    @classmethod
    def of(cls, done: Iteration, stage: int = 1) -> Self:
        place = done.number, done.positions, done.elapsed_s, done.learning_rate, done.score_weight
        errors = done.train_rmse, done.validation.packed, done.validation.float_subset, done.validation.packed_subset
        times = done.train_ms, done.device_ms, done.loader_ms, done.validation.milliseconds
        return cls(*place, *errors, *times, stage)


class Listener:
    """Follows a run. The weights are whole during each call. A listener that reads them must exist on every rank."""

    def begin(self) -> None:
        """Before the first iteration."""

    def after(self, iteration: Iteration) -> None:
        pass

    def end(self) -> None:
        """After the last iteration, unless the run has failed. The saver is called even then."""

    def close(self) -> None:
        """Last of all, however the run has ended."""
