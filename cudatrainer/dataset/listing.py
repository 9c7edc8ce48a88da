"""Which files a path to training data stands for, and in what format."""

import itertools
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from cudatrainer.board.records import RECORD
from cudatrainer.dataset.data_file import refuse_if_foreign, starts_like_records
from cudatrainer.dataset.hold_out import VALIDATION_FOLDER
from cudatrainer.dataset.importers.catalogue import CAISSA, Format
from cudatrainer.dataset.importers.unpacking import PACKED_SUFFIXES, compression_of
from cudatrainer.errors import TrainerError, file_errors
from cudatrainer.support.log import log
from cudatrainer.support.platforms import by_name

RECORD_SUFFIXES = ".dat", ".bin"
FOREIGN_SUFFIXES = ".binpack", ".vf", ".viri", ".bf", ".data"
CONVERTIBLE_SUFFIXES = ".pgn", ".plain", ".epd", ".book", *PACKED_SUFFIXES
HEAD_BYTES = 1 << 16
FOLDER_PROBES, MOST_NAMED = 16, 5
PROSE_SUFFIXES = ".md", ".txt", ".log", ".json", ".yaml", ".tsv", ".py", ".sh"


def _head(path: Path) -> bytes:
    with file_errors(path, "read"):
        if not path.is_file():  # opening a FIFO would hang
            return b""
        with open(path, "rb") as file:
            return file.read(HEAD_BYTES)


def _holds_records(path: Path) -> bool:
    return len(head := _head(path)) >= RECORD.itemsize and starts_like_records(head)


def _foreign_formats(path: Path) -> list[Format]:
    """Those that fit it, and that can be trained from."""
    head = _head(path)
    if starts_like_records(head) or compression_of(head):
        return []
    from cudatrainer.dataset.importers.detect import possible_formats  # a run on Caissa's records needs no importer

    return [format for format in possible_formats(path, head) if format != CAISSA and not format.is_text]


def _format_of(path: Path, preferred: Format | None) -> Format:
    """What fits no other format goes as Caissa's records, whose checks will say what is wrong with it."""
    formats = _foreign_formats(path)
    if preferred and (preferred in formats or not (formats or starts_like_records(_head(path)))):
        if not formats:
            refuse_if_foreign([path], path)
        return preferred
    if len(formats) > 1:
        raise TrainerError(
            f"{path}: this could be {' or '.join(each.name for each in formats)}; say which with --dataFormat"
        )
    return formats[0] if formats else CAISSA


def _pass_over(folder: Path, files: list[Path], reason: str) -> None:
    if files:
        others = f" and {len(files) - MOST_NAMED:,} more" if len(files) > MOST_NAMED else ""
        names = ", ".join(file.name for file in files[:MOST_NAMED])
        log.warning(f"{folder}: passing over {names}{others}: {reason}")


def _members(folder: Path) -> list[Path]:
    with file_errors(folder, "read the data folder"):
        return by_name(path for path in folder.iterdir() if not path.name.startswith(".") and not path.is_dir())


def _with_suffix(paths: list[Path], *suffixes: str) -> list[Path]:
    return [path for path in paths if path.suffix.lower() in suffixes]


def _require_some(folder: Path, files: list[Path], members: list[Path]) -> list[Path]:
    if not files:
        refuse_if_foreign([path for path in members if path.is_file() and path.suffix != ".md"][:FOLDER_PROBES], folder)
        raise TrainerError(f"{folder}: the data folder has no .dat or .bin files, and no other training data")
    return files


def _looks_like_data(path: Path) -> bool:
    with suppress(TrainerError):
        return path.suffix.lower() not in PROSE_SUFFIXES and (_holds_records(path) or bool(_foreign_formats(path)))
    return False


def _has_data(folder: Path) -> bool:
    """A folder is judged by its first few files, and those of the folders in it."""
    files = (Path(parent, name) for parent, _, names in os.walk(folder) for name in sorted(names))
    return any(map(_looks_like_data, itertools.islice(files, FOLDER_PROBES)))


def _name_the_rest(folder: Path, members: list[Path], known: Iterable[Path]) -> None:
    """A folder must go on standing for the same files, so other data in it can only be pointed out."""
    others = sorted(set(members) - set(known))
    _pass_over(folder, [*filter(_looks_like_data, others)], "such a file counts only if it is named")
    with file_errors(folder, "read the data folder"):
        folders = sorted(path for path in folder.iterdir() if path.is_dir() and not path.name.startswith("."))
    with_data = [path for path in folders if path.name != VALIDATION_FOLDER and _has_data(path)]
    _pass_over(folder, with_data, "a subfolder counts only if it is named")


def validation_folder(path: Path) -> Path | None:
    """That within a data folder, unless it is empty."""
    folder = path / VALIDATION_FOLDER
    return folder if folder.is_dir() and any(file.suffix.lower() != ".md" for file in _members(folder)) else None


def list_records(path: Path) -> list[Path]:
    """A folder's .dat and .bin files by name, or the one file that `path` is."""
    if path.is_file():
        return [path]
    members = _members(path)
    files = _require_some(path, _with_suffix(members, *RECORD_SUFFIXES), members)
    _name_the_rest(path, members, files)
    return files


def list_any(path: Path, preferred: Format | None) -> dict[Path, Format]:
    """A folder that holds Caissa's records stands for those alone, as it did before other formats were read."""
    if path.is_file():
        return {path: _format_of(path, preferred)}
    members = _members(path)
    named = _with_suffix(members, *RECORD_SUFFIXES)
    if any(map(_holds_records, named)):
        foreign = [*filter(_foreign_formats, named), *_with_suffix(members, *FOREIGN_SUFFIXES, *CONVERTIBLE_SUFFIXES)]
        _pass_over(path, foreign, "beside Caissa's records, a file of another format counts only if it is named")
        _name_the_rest(path, members, [*named, *foreign])
        return dict.fromkeys(by_name(set(named) - set(foreign)), CAISSA)
    named = _with_suffix(members, *RECORD_SUFFIXES, *FOREIGN_SUFFIXES)
    known = set(named).union(filter(_foreign_formats, set(members) - set(named)))
    files = _require_some(path, by_name(known), members)
    _pass_over(path, _with_suffix(members, *CONVERTIBLE_SUFFIXES), "text and packed data need convertData first")
    _name_the_rest(path, members, [*files, *_with_suffix(members, *CONVERTIBLE_SUFFIXES)])
    return {file: _format_of(file, preferred) for file in files}
