"""The files of a data set, seen as one sequence of blocks. No file stays open."""

import bisect
import hashlib
import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from cudatrainer.dataset.data_file import BLOCK_RECORDS, Block, DataFile, refuse_if_foreign
from cudatrainer.errors import TrainerError, file_errors
from cudatrainer.support.aliases import Aliases
from cudatrainer.support.log import log
from kernels.spec import ceil_div

EXTENSIONS = (".dat", ".bin")
FOLDER_PROBES = 16


def list_data_files(path: Path) -> list[Path]:
    """A folder's .dat and .bin files by name, or the one file that `path` is."""
    with file_errors(path, "read the data folder"):
        if path.is_file():
            return [path]
        named = [p for p in path.iterdir() if p.suffix.lower() in EXTENSIONS and not p.name.startswith(".")]
        files = sorted(p for p in named if not p.is_dir())
        others = [] if files else sorted(p for p in path.iterdir() if p.is_file() and p.suffix.lower() != ".md")
    if not files:
        refuse_if_foreign(others[:FOLDER_PROBES], path)
        raise TrainerError(f"{path}: the data folder has no .dat or .bin files")
    return files


class DataSet:
    """The records that its files hold now. Any that are appended later are not part of it."""

    def __init__(self, paths: Iterable[Path], like: "DataSet | None" = None, skips_aliases: bool = False) -> None:
        """`like` is an earlier view of the same data, or of a copy. What has been added since then is left out."""
        self.paths, aliases, digest = tuple(paths), Aliases(), hashlib.sha256()
        listed = {(k, file.name): file for k, path in enumerate(self.paths) for file in list_data_files(path)}
        self._members: dict[tuple[int, str], DataFile] = {}
        earlier = like._members if like and like._members.keys() <= listed.keys() else {}
        for key in earlier or listed:
            if first := aliases.earlier_name(listed[key]):
                log.warning(
                    f"{listed[key]}: it is {first} again, and {'is passed over' if skips_aliases else 'counts twice'}"
                )
            if not (first and skips_aliases):
                self._members[key], head = DataFile.probed(listed[key], earlier[key].size if earlier else None)
                digest.update(self._members[key].size.to_bytes(8, "little") + head)
        self._files = list(self._members.values())
        self.files, self.sizes = [file.path for file in self._files], [file.size for file in self._files]
        self._counts = [file.records for file in self._files]
        self._first_blocks = [0, *itertools.accumulate(ceil_div(n, BLOCK_RECORDS) for n in self._counts)]
        self.records, self.blocks = sum(self._counts), self._first_blocks[-1]
        if not self.records:
            raise TrainerError(f"{self}: the data files hold no records")
        # Tells one data set from another, wherever it lies.
        self.fingerprint = f"{len(self.files)}:{sum(self.sizes)}:{digest.hexdigest()[:12]}"

    def __str__(self) -> str:
        return ", ".join(map(os.fspath, self.paths))

    def require_mostly_valid(self) -> None:
        for file in self._files:
            file.require_mostly_valid()

    def block(self, index: int) -> Block:
        file = bisect.bisect_right(self._first_blocks, index) - 1
        first = (index - self._first_blocks[file]) * BLOCK_RECORDS
        return Block(self._files[file], first, min(BLOCK_RECORDS, self._counts[file] - first))

    def spans(self, length: int) -> Iterator[Block]:
        """Every record, in order, in blocks of up to `length`."""
        for file, count in zip(self._files, self._counts, strict=True):
            yield from (Block(file, first, min(length, count - first)) for first in range(0, count, length))
