"""YAML as nodes, which keep each value's text and its line."""

import re
import reprlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from cudatrainer.errors import TrainerError
from cudatrainer.support.text import printable, read_text
from cudatrainer.support.values import Parser

MAX_YAML_BYTES = 1 << 20  # PyYAML would take minutes over a data file that is given by mistake


def _with_plain_spaces(text: str) -> str:
    """Text pasted from a web page has no-break spaces. Only those between two words could be part of a path."""
    return re.sub(r"(?<![\w/])\xa0+|\xa0(?![\w/])", lambda run: " " * len(run[0]), text)


def value_of(node: yaml.Node) -> str | list[str] | None:
    """The text as written. YAML's own typing would read 010 as 8 and a folder named `no` as false."""
    if isinstance(node, yaml.SequenceNode) and all(isinstance(item, yaml.ScalarNode) for item in node.value):
        return [item.value for item in node.value]
    if isinstance(node, yaml.ScalarNode):
        return None if node.tag.endswith(":null") else node.value
    raise TrainerError("expected a value or a list of values")


def parse_yaml(text: str, source: object) -> yaml.Node | None:
    """None if it has only comments."""
    if not text.strip():  # a failed download or export must not start a run with the defaults
        raise TrainerError(f"{source}: the file is empty")
    try:
        return yaml.compose(_with_plain_spaces(text), yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or str(error).splitlines()[0]
        raise TrainerError(f"{source}{f', line {mark.line + 1}' if mark else ''}: not valid YAML: {problem}") from None


def read_yaml(path: Path) -> yaml.Node | None:
    return parse_yaml(read_text(path, MAX_YAML_BYTES), path)


REQUIRED = object()


class Section:
    """A mapping with known keys. An error names the line and the key, with those of the sections around it."""

    def __init__(self, node: yaml.Node | None, keys: Sequence[str], source: object, prefix: str = "") -> None:
        self._node, self._source, self._prefix = node, source, prefix
        self._entries: dict[str, yaml.Node] = {}
        self._sections: dict[str, Section] = {}
        self.taken: dict[str, object] = {}  # the values that were read, but for defaults
        if not isinstance(node, yaml.MappingNode):
            raise self.error("", f"expected the keys {', '.join(keys)}")
        for name, value in node.value:
            key = name.value if isinstance(name, yaml.ScalarNode) else "?"
            is_repeated, self._entries[key] = key in self._entries, value
            if key not in keys or is_repeated:
                raise self.error(
                    key, "it is given twice" if is_repeated else f"unknown; the keys are {', '.join(keys)}"
                )

    def error(self, key: str, problem: str) -> TrainerError:
        """The key may lead into sections, as `L1.weights.scale` does."""
        first, _, rest = key.partition(".")
        if rest and first in self._sections:
            return self._sections[first].error(rest, problem)
        node = self._entries.get(first, self._node)
        place = f"{self._source}, line {node.start_mark.line + 1}" if node else self._source
        return TrainerError(": ".join(filter(None, [str(place), printable(self._prefix + key).rstrip("."), problem])))

    def value(self, key: str, parse: Parser, default: Any = REQUIRED) -> Any:
        if key not in self._entries:
            if default is REQUIRED:
                raise self.error(key, "it is missing")
            return default
        try:
            text = value_of(self._entries[key])
            parsed = parse("none" if text is None else text)
        except TrainerError as error:
            raise self.error(key, str(error)) from None
        except ValueError as error:
            raise self.error(key, f"expected {error}, not {reprlib.repr(text)}") from None
        if parsed != default:
            self.taken[key] = parsed
        return parsed

    def has(self, key: str) -> bool:
        node = self._entries.get(key)
        return node is not None and not (isinstance(node, yaml.ScalarNode) and value_of(node) in (None, "none"))

    def names_in(self, key: str) -> list[str]:
        """For a section whose keys are the user's own."""
        node = self._entries[key]
        pairs = node.value if isinstance(node, yaml.MappingNode) else ()
        return [name.value for name, _ in pairs if isinstance(name, yaml.ScalarNode)]

    def section(self, key: str, keys: Sequence[str]) -> "Section":
        if not self.has(key):
            raise self.error(key, "it is missing")
        self._sections[key] = Section(self._entries[key], keys, self._source, f"{self._prefix}{key}.")
        self.taken[key] = self._sections[key].taken
        return self._sections[key]
