"""YAML configs: a mapping from the flags' names to their values, perhaps with a list of stages."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeAlias

import yaml

from cudatrainer.errors import TrainerError
from cudatrainer.support.yaml_text import value_of

Flags: TypeAlias = dict[str, object]
Check: TypeAlias = Callable[[Flags], object]  # raises TrainerError
STAGES = "stages"
MAX_STAGES = 100


@contextmanager
def at_line_of(node: yaml.Node, path: Path) -> Iterator[None]:
    try:
        yield
    except TrainerError as error:
        raise TrainerError(f"{path}, line {node.start_mark.line + 1}: {error}") from None


def entries_in(node: yaml.Node | None, path: Path, example: str) -> dict[str, tuple[yaml.Node, yaml.Node]]:
    """The nodes of each key and its value."""
    if node is not None and not isinstance(node, yaml.MappingNode):
        with at_line_of(node, path):
            raise TrainerError(f"expected lines such as `{example}`")
    entries = {}
    for key, value in node.value if node else []:
        with at_line_of(key, path):
            if (name := str(value_of(key)).removeprefix("--")) in entries:
                raise TrainerError(f"{name} is given twice")
        entries[name] = key, value
    return entries


def setting_in(node: yaml.Node) -> str | list[str] | None:
    """A mapping, such as that of each tensor's rate, becomes the flag's own `name=value` entries."""
    if isinstance(node, yaml.MappingNode):
        return [f"{value_of(name)}={value_of(value)}" for name, value in node.value]
    return value_of(node)


def flags_in(node: yaml.Node | None, path: Path, check: Check, has_stages: bool = True) -> Flags:
    """Each is checked by itself, so that an error has its line."""
    flags: Flags = {}
    for flag, (key, value) in entries_in(node, path, "LR: 1e-3").items():
        if flag == STAGES and has_stages:
            with at_line_of(key, path):
                if not isinstance(value, yaml.SequenceNode) or not 0 < len(value.value) <= MAX_STAGES:
                    raise TrainerError(f"stages: expected a list of 1 to {MAX_STAGES}, each begun by a `-`")
            flags[flag] = [flags_in(stage, path, lambda own: check({STAGES: [own]}), False) for stage in value.value]
            continue
        with at_line_of(key, path):
            flags[flag] = setting_in(value)
            if flags[flag] is None:
                raise TrainerError(f"{flag} has no value")
            check({flag: flags[flag]})
    return flags
