"""The section `inputs` of an architecture file."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from cudatrainer.errors import TrainerError
from cudatrainer.nets.own_inputs.input_set import OwnInputs, load_function
from cudatrainer.support import values
from cudatrainer.support.yaml_text import Section
from kernels.limits import MAX_LISTED_ROWS, MAX_OWN_ACTIVE, MAX_OWN_SETS

KEYS = "file", "function", "hash", "rows", "maxActive", "weights"
NAME = r"[A-Za-z][A-Za-z0-9_]{0,31}"
OTHER_MEANINGS = "all", "factorizer", "leb128", "weights", "biases"  # in options, and in a file's list of tensors


def _hash_of(table: Section, function: str, folder: Path | None) -> str:
    """The definition keeps the hash in the place of the file, so a run is the same wherever that lies."""
    stated = table.value("hash", values.matching("[0-9a-f]{16}", "16 hexadecimal digits"), None)
    if stated and not table.has("file"):
        return str(stated)
    file = table.value("file", values.path)
    if folder is None:
        raise table.error("file", "code is run only for an architecture file that is given by its path")
    try:
        found = load_function(folder / file, function)
    except TrainerError as error:
        raise table.error("file", str(error)) from None
    if stated not in (None, found):
        raise table.error("hash", f"{function} has changed, and now has the hash {found}")
    del table.taken["file"]
    table.taken["hash"] = found
    return found


def described_sets(
    root: Section, reserved: Sequence[str], folder: Path | None
) -> Iterator[tuple[str, Section, OwnInputs]]:
    """In the order of their names, since the order of keys means nothing."""
    if not root.has("inputs"):
        return
    if not 0 < len(names := root.names_in("inputs")) <= MAX_OWN_SETS:
        raise root.error("inputs", f"expected 1 to {MAX_OWN_SETS} names of tables, each with {', '.join(KEYS)}")
    section, taken = root.section("inputs", names), {name.lower() for name in (*reserved, *OTHER_MEANINGS)}
    for name in sorted(names):
        if not re.fullmatch(NAME, name) or name.lower() in taken:
            raise section.error(name, "a table needs a name that means nothing else, of letters, digits and _")
        taken.add(name.lower())
        table = section.section(name, KEYS)
        function = table.value("function", values.matching(NAME.replace("31", "63"), "the name of a function"))
        rows = table.value("rows", values.integer(1, MAX_LISTED_ROWS))
        max_active = table.value("maxActive", values.integer(1, MAX_OWN_ACTIVE))
        yield name, table, OwnInputs(function, _hash_of(table, function, folder), rows, max_active)
