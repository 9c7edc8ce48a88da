"""A file of training data in any format that can be written. It appears whole or not at all."""

from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from cudatrainer.board.records import UNKNOWN, Records
from cudatrainer.dataset.exporters import binpack, viriformat
from cudatrainer.dataset.exporters.games import in_whole_games, joined
from cudatrainer.dataset.exporters.positions import as_bullet, as_marlin, marlin_as_text
from cudatrainer.dataset.importers.catalogue import CAISSA, FORMATS, WRITTEN_SUFFIXES, Format
from cudatrainer.dataset.importers.entries import PLACEHOLDER, RULES, Entries
from cudatrainer.dataset.importers.input_files import Input
from cudatrainer.dataset.importers.normalise import Treatment, normalise
from cudatrainer.dataset.shuffle import Shuffle, check_records_output, shuffled
from cudatrainer.errors import TrainerError, file_errors
from cudatrainer.support.atomic import atomic_write
from cudatrainer.support.outputs import check_output

NO_SCORE, LARGEST_SCORE = 32002, 32767  # the first is Stockfish's mark, and beyond what viriformat's filter lets pass
TEXT_LINES = 1 << 14  # at a time
GAME_WRITERS = {"viri": viriformat.encode, "binpack": binpack.encode}


class Output:
    def __init__(self, path: Path, asked: Format | None) -> None:
        """Without `asked`, the name tells the format."""
        self.path, named = path, FORMATS.get(WRITTEN_SUFFIXES.get(path.suffix.lower(), ""))
        self.format = asked or named or CAISSA
        self.written, self.left_out = 0, Counter[str]()
        # Many engines call their viriformat files binpacks.
        if named and named != self.format and (named.name, self.format.name) != ("binpack", "viri"):
            raise TrainerError(f"{path}: its name stands for {named.title}, but --to says {self.format.title}")

    def check(self, inputs: Iterable[Path], overwrite: bool) -> None:
        """Nothing tells another format's file from games that took weeks, so none is replaced unasked."""
        if self.format == CAISSA:
            return check_records_output(self.path, inputs, overwrite)
        check_output(self.path, inputs, overwrite=True, needs_folder=False)
        if self.path.exists() and self.path.stat().st_size and not overwrite:
            raise TrainerError(f"{self.path}: the file exists; choose another name, or give --overwrite")

    def require_fit(self, source: Path, format: Format) -> None:
        if self.format.name == "viri" and not format.has_moves:
            raise TrainerError(
                f"{source}: the positions of {format.title} are without moves, and cannot become viriformat's games; "
                "write bulletformat (.bf) or binpack instead"
            )

    def require_fit_for(self, inputs: Iterable[Input]) -> None:
        """Before any work is done."""
        for each in inputs:
            if each.first_format:
                self.require_fit(each.path, each.first_format)

    def report(self) -> Iterator[str]:
        yield from (f"left out, {cause}: {count}" for cause, count in self.left_out.items() if count)
        yield f"positions written: {self.written}"
        yield f"output: {self.path}"

    def _labelled(self, entries: Entries) -> Entries:
        """These formats have a result for every position, and no field for a tablebase's."""
        entries = joined([entries])
        entries["result"] = np.where(entries["tablebase"] == UNKNOWN, entries["result"], entries["tablebase"])
        lacks_score = entries["drop"] == PLACEHOLDER
        entries["score"][lacks_score] = NO_SCORE * (1 - 2 * entries["black_to_move"][lacks_score].astype(np.int32))
        entries["score"] = entries["score"].clip(-LARGEST_SCORE, LARGEST_SCORE)
        lacks_result = entries["result"] == UNKNOWN
        self.left_out["no game result"] += int(lacks_result.sum())
        return entries[~lacks_result] if lacks_result.any() else entries

    def _words(self, blocks: Iterable[Entries]) -> Iterator[Records]:
        for entries in blocks:
            if self.format == CAISSA:
                words = normalise(entries, Treatment(keep_all=True), np.zeros(len(RULES), np.int64))
            else:
                words = (as_bullet if self.format.name == "bullet" else as_marlin)(self._labelled(entries))
            self.written += len(words)
            yield words

    def _content(self, blocks: Iterable[Entries], shuffle: Shuffle | None) -> Iterator[bytes | memoryview]:
        if encode := GAME_WRITERS.get(self.format.name):
            for entries in in_whole_games(map(self._labelled, blocks)):
                content, count = encode(entries)
                self.written += count
                self.left_out["no legal move"] += len(entries) - count
                yield content
            return
        words = self._words(blocks)
        for block in shuffled(words, shuffle, shuffle.scratch_folder or self.path.parent) if shuffle else words:
            for first in range(0, len(block), TEXT_LINES):
                piece = block[first : first + TEXT_LINES]
                yield (marlin_as_text(piece) if self.format.is_text else piece).data

    def write(self, blocks: Iterable[Entries], shuffle: Shuffle | None = None) -> None:
        """Games are never shuffled."""
        with file_errors(self.path.parent, "make the folder"):
            self.path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(self.path) as file:
            file.writelines(self._content(blocks, shuffle))
            if not self.written:
                causes = " or ".join(+self.left_out) or "been dropped"
                raise TrainerError(
                    f"{self.path}: {self.format.title} can hold none of the positions: they have {causes}"
                )
