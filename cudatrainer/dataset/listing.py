"""Which files a path to training data stands for, and in what format."""

from pathlib import Path

from cudatrainer.board.records import RECORD
from cudatrainer.dataset.data_file import refuse_if_foreign, starts_like_records
from cudatrainer.dataset.importers.catalogue import CAISSA, Format
from cudatrainer.dataset.importers.unpacking import PACKED_SUFFIXES, compression_of
from cudatrainer.errors import TrainerError, file_errors
from cudatrainer.support.log import log

RECORD_SUFFIXES = ".dat", ".bin"
FOREIGN_SUFFIXES = ".binpack", ".vf", ".viri", ".bf", ".data"
CONVERTIBLE_SUFFIXES = ".pgn", ".plain", ".epd", ".book", *PACKED_SUFFIXES
HEAD_BYTES = 1 << 16
FOLDER_PROBES = 16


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
        others = f" and {len(files) - 1:,} more" * (len(files) > 1)
        log.warning(f"{folder}: passing over {files[0].name}{others}: {reason}")


def _members(folder: Path) -> list[Path]:
    with file_errors(folder, "read the data folder"):
        return sorted(path for path in folder.iterdir() if not path.name.startswith(".") and not path.is_dir())


def _with_suffix(paths: list[Path], *suffixes: str) -> list[Path]:
    return [path for path in paths if path.suffix.lower() in suffixes]


def _require_some(folder: Path, files: list[Path], members: list[Path]) -> list[Path]:
    if not files:
        refuse_if_foreign([path for path in members if path.is_file() and path.suffix != ".md"][:FOLDER_PROBES], folder)
        raise TrainerError(f"{folder}: the data folder has no .dat or .bin files, and no other training data")
    return files


def list_records(path: Path) -> list[Path]:
    """A folder's .dat and .bin files by name, or the one file that `path` is."""
    if path.is_file():
        return [path]
    members = _members(path)
    return _require_some(path, _with_suffix(members, *RECORD_SUFFIXES), members)


def list_any(path: Path, preferred: Format | None) -> dict[Path, Format]:
    """A folder that holds Caissa's records stands for those alone, as it did before other formats were read."""
    if path.is_file():
        return {path: _format_of(path, preferred)}
    members = _members(path)
    named = _with_suffix(members, *RECORD_SUFFIXES)
    if any(map(_holds_records, named)):
        foreign = [*filter(_foreign_formats, named), *_with_suffix(members, *FOREIGN_SUFFIXES, *CONVERTIBLE_SUFFIXES)]
        _pass_over(path, foreign, "beside Caissa's records, a file of another format counts only if it is named")
        return dict.fromkeys(sorted(set(named) - set(foreign)), CAISSA)
    named = _with_suffix(members, *RECORD_SUFFIXES, *FOREIGN_SUFFIXES)
    known = set(named).union(filter(_foreign_formats, set(members) - set(named)))
    files = _require_some(path, sorted(known), members)
    _pass_over(path, _with_suffix(members, *CONVERTIBLE_SUFFIXES), "text and packed data need convertData first")
    return {file: _format_of(file, preferred) for file in files}
