"""The names in a run's folder, and the lock on it."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from decimal import Decimal
from pathlib import Path

from cudatrainer.errors import TrainerError, file_errors
from cudatrainer.formats.checkpoint import Checkpoint, Summary, read_checkpoint, read_summary
from cudatrainer.nets.containers import NET_SUFFIXES
from cudatrainer.support.atomic import TEMPORARY_SUFFIX
from cudatrainer.support.log import log
from cudatrainer.support.platforms import is_in_use, locked_folder
from cudatrainer.support.values import billions

MILESTONE = r"-([0-9]+(?:\.[0-9]+)?)B"
CHECKPOINTS = rf"({MILESTONE}|-best)?\.ckpt"
SETTINGS_FILES = r"-settings(-resume-.*)?\.txt"
NET_SUFFIX = "|".join(map(re.escape, NET_SUFFIXES))
TABLES = r"-(progress|weights|test-positions|results|sparsity)\.tsv"
OUTPUTS = rf"{CHECKPOINTS}|({MILESTONE}|-best|-average)?({NET_SUFFIX})|{SETTINGS_FILES}|{TABLES}"


def milestone_of(path: Path) -> int | None:
    """The positions that a snapshot is named by."""
    found = re.search(rf"{MILESTONE}(\.ckpt|{NET_SUFFIX})$", path.name)
    return int(Decimal(found[1]).scaleb(9)) if found else None


class RunFolder:
    def __init__(self, name: str | Path) -> None:
        self.path = Path(name)
        self.prefix = Path(os.path.abspath(name)).name
        if not self.prefix:
            raise TrainerError(f"--name {name}: the output folder needs a name")
        if self.path.exists() and not self.path.is_dir():
            raise TrainerError(f"--name {name}: it is a file, not a folder")

    def file(self, suffix: str) -> Path:
        return self.path / (self.prefix + suffix)

    def snapshot(self, positions: int, extension: str) -> Path:
        return self.file(f"-{billions(positions)}{extension}")

    def files(self, suffixes: str = OUTPUTS) -> list[Path]:
        """Those of this run whose suffix matches the pattern. Other files are never touched."""
        if not self.path.is_dir():
            return []
        with file_errors(self.path, "list"):
            pattern = re.compile(f"{re.escape(self.prefix)}(?:{suffixes})")
            return sorted(path for path in self.path.iterdir() if pattern.fullmatch(path.name))

    def hint_at_strangers(self) -> str:
        """A folder that was renamed or copied still has the old prefix on its files."""
        strangers = sorted(set(self.path.glob("*.ckpt")) - set(self.files()), key=lambda path: len(path.name))
        return f"to continue from a checkpoint with another prefix, give --resume {strangers[0]}" if strangers else ""

    def hint_at_stages(self) -> str:
        within = [path for path in self.path.glob("*/*.ckpt") if path.stem == path.parent.name]
        if not within:
            return ""
        last = max(within, key=lambda path: path.stat().st_mtime_ns).parent
        return f"to continue its stages, repeat the command with its --config; for the latest alone, give --name {last}"

    def own_name(self, path: Path) -> Path | None:
        """`path` as `files` would list it, if it is one of them."""
        inside = self.path.is_dir() and path.parent.samefile(self.path)
        return self.path / path.name if inside and self.path / path.name in self.files() else None

    def require_apart_from(self, data: Iterable[str], net_suffix: str) -> None:
        """Nets without a header have the suffix of training data."""
        for path in map(Path, data if net_suffix == ".bin" and self.path.is_dir() else ()):
            if path.exists() and (path.samefile(self.path) or self.own_name(path)):
                raise TrainerError(f"--name {self.path}: its .bin nets would be mixed up with the data {path}")

    def contents(self) -> list[tuple[Path, int, int]]:
        return [(path, path.lstat().st_size, path.lstat().st_mtime_ns) for path in self.files()]

    def summaries(self, passed_over: Callable[[TrainerError], None] = lambda error: None) -> dict[Path, Summary]:
        """The checkpoints with the most positions first, then the best, then the newest. Not yet verified."""
        found = {}
        for path in self.files(CHECKPOINTS):
            try:
                if not path.is_file():  # opening a FIFO would hang
                    raise TrainerError(f"{path}: not a regular file")
                found[path] = read_summary(path)
            except TrainerError as error:
                passed_over(error)
        best = self.file("-best.ckpt")
        order = sorted(found, key=lambda p: (found[p].positions, p == best, p.stat().st_mtime_ns), reverse=True)
        return {path: found[path] for path in order}

    def read_leading(self) -> tuple[Path, Checkpoint] | None:
        """The first valid checkpoint in the order of `summaries`."""

        def passed_over(error: TrainerError) -> None:
            log.warning(f"passing over {error}")

        for path in self.summaries(passed_over):
            try:
                return path, read_checkpoint(path)
            except TrainerError as error:
                passed_over(error)
        return None

    def remove(self, paths: list[Path]) -> None:
        for path in paths:
            with file_errors(path, "remove"):
                path.unlink(missing_ok=True)

    def prune(self, paths: list[Path]) -> None:
        """A file that another program holds is left for the next time."""
        for path in paths:
            try:
                self.remove([path])
            except TrainerError as error:
                if not is_in_use(error):
                    raise

    def remove_unfinished(self) -> None:
        self.prune([p for p in self.path.glob(f".*{TEMPORARY_SUFFIX}") if f".{self.prefix}" in p.name])

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Creates the folder and keeps other processes out."""
        with ExitStack() as stack:
            with file_errors(self.path, "use the output folder"):
                self.path.mkdir(parents=True, exist_ok=True)
                try:
                    stack.enter_context(locked_folder(self.path))
                except BlockingIOError:
                    raise TrainerError(
                        f"{self.path}: another process is training into this folder (it is locked)"
                    ) from None
            yield
