"""The files of a data set. If all are Caissa's records, they are also one sequence of blocks. No file stays open."""

import bisect
import hashlib
import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from cudatrainer.dataset.data_file import BLOCK_RECORDS, Block, DataFile
from cudatrainer.dataset.importers.catalogue import CAISSA, FORMATS, Format
from cudatrainer.dataset.listing import list_any, list_records
from cudatrainer.errors import TrainerError
from cudatrainer.support.aliases import Aliases
from cudatrainer.support.log import log
from cudatrainer.support.text import plural
from cudatrainer.support.values import abbreviated
from kernels.spec import ceil_div

FOREIGN_MARK = ":foreign"  # ends the fingerprint of a set whose size does not tell its positions


class DataSet:
    """The positions that its files hold now. Any that are appended later are not part of it."""

    def __init__(
        self,
        paths: Iterable[Path],
        data_format: str | None = None,
        *,
        like: "DataSet | None" = None,
        only_records: bool = False,
        skips_aliases: bool = False,
        without: "DataSet | None" = None,
    ) -> None:
        """`like` is an earlier view of the same data, or of a copy. What has been added since then is left out.

        So are the files of `without`, and their copies.
        """
        self.paths, aliases, digest = tuple(paths), Aliases(), hashlib.sha256()
        preferred = FORMATS[data_format] if data_format else None
        listed: dict[tuple[int, str], tuple[Path, Format]] = {}
        for k, path in enumerate(self.paths):
            found = dict.fromkeys(list_records(path), CAISSA) if only_records else list_any(path, preferred)
            listed |= {(k, file.name): (file, format) for file, format in found.items()}
        self._named: dict[tuple[int, str], DataFile] = {}
        self.sources: list[list[DataFile]] = [[] for _ in self.paths]  # the files of each path
        self.left_out: list[Path] = []
        earlier = like._named if like and like._named.keys() <= listed.keys() else {}
        for key in earlier or listed:
            path, format = listed[key]
            if first := aliases.earlier_name(path):
                log.warning(f"{path}: it is {first} again, and {'is passed over' if skips_aliases else 'counts twice'}")
            if not (first and skips_aliases):
                as_seen = (earlier[key].format, earlier[key].size) if earlier else (format, None)
                file, head = DataFile.probed(path, *as_seen)
                if without and without.holds(file):
                    self.left_out.append(path)
                    continue
                self._named[key] = file
                self.sources[key[0]].append(file)
                digest.update(file.size.to_bytes(8, "little") + head)
        self.members = list(self._named.values())
        self._by_checksum = {file.checksum: file for file in self.members}
        self._by_inode = {file.inode: file for file in self.members}
        self.files, self.sizes = [file.path for file in self.members], [file.size for file in self.members]
        self.has_only_records = all(file.format == CAISSA for file in self.members)
        self._counts = [file.records for file in self.members]
        self._first_blocks = [0, *itertools.accumulate(ceil_div(n, BLOCK_RECORDS) for n in self._counts)]
        self.records, self.blocks = sum(self._counts), self._first_blocks[-1]
        if not self.records and self.left_out:
            raise TrainerError(
                f"{self}: all of it is validation data too, so nothing is left to train on. Leave --validationData "
                "out, and a part is held out"
            )
        if not self.records:
            raise TrainerError(f"{self}: the data files hold no records")
        # Tells one data set from another, wherever it lies.
        self.fingerprint = f"{len(self.files)}:{sum(self.sizes)}:{digest.hexdigest()[:12]}"
        self.fingerprint += FOREIGN_MARK * (not self.has_only_records)

    def __str__(self) -> str:
        return ", ".join(map(os.fspath, self.paths))

    @property
    def amount(self) -> str:
        titles = dict.fromkeys(file.format.title for file in self.members)
        is_exact = all(file.format.has_records for file in self.members)
        count = f"{self.records:,}" if is_exact else f"about {abbreviated(self.records)}"
        kinds = "" if self.has_only_records else f" ({', '.join(titles)})"
        return f"{count} positions in {len(self.files):,} {plural('file', len(self.files))}{kinds}"

    def holds(self, file: DataFile) -> bool:
        alike = self._by_checksum.get(file.checksum), self._by_inode.get(file.inode)
        return any(file.is_copy_of(own) for own in alike if own)

    def require_mostly_valid(self) -> None:
        for file in self.members:
            file.require_mostly_valid()

    def block(self, index: int) -> Block:
        file = bisect.bisect_right(self._first_blocks, index) - 1
        first = (index - self._first_blocks[file]) * BLOCK_RECORDS
        return Block(self.members[file], first, min(BLOCK_RECORDS, self._counts[file] - first))

    def spans(self, length: int) -> Iterator[Block]:
        """Every record, in order, in blocks of up to `length`."""
        for file, count in zip(self.members, self._counts, strict=True):
            yield from (Block(file, first, min(length, count - first)) for first in range(0, count, length))
