"""The progress columns as TensorBoard's scalars, over the positions trained."""

from typing import Any

from cudatrainer.errors import TrainerError, file_errors
from cudatrainer.runs.folder import RunFolder
from cudatrainer.runs.tables import PROGRESS_COLUMNS
from cudatrainer.support.log import only_reporting
from cudatrainer.training.iteration import Iteration, Listener, Record

FLUSH_SECONDS = 10


def summary_writer_type() -> Any:
    try:
        from tensorboardX import SummaryWriter
    except ImportError as error:
        raise TrainerError(f"--tensorboard needs tensorboardX; install cudatrainer[tensorboard] ({error})") from None
    return SummaryWriter


class TensorBoard(Listener):
    def __init__(self, folder: RunFolder, positions: int) -> None:
        path = folder.path.absolute() / "tensorboard"  # the library would take `s3:...` for a bucket
        with file_errors(path, "write"):
            # Purging hides what an earlier process logged beyond the checkpoint.
            self._writer = summary_writer_type()(str(path), purge_step=positions + 1, flush_secs=FLUSH_SECONDS)

    def after(self, iteration: Iteration) -> None:
        with only_reporting():
            for column, value in zip(PROGRESS_COLUMNS, Record.of(iteration), strict=False):
                if column != "positions":
                    self._writer.add_scalar(column, value, iteration.positions)

    def close(self) -> None:
        with only_reporting():
            self._writer.close()
