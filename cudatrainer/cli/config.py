"""YAML configs: a mapping from the flags' names to their values."""

import re
from pathlib import Path

import yaml

from cudatrainer.errors import TrainerError
from cudatrainer.settings import NAMES, Settings
from cudatrainer.support.text import read_text


def _with_plain_spaces(text: str) -> str:
    """Text pasted from a web page has no-break spaces. Only those between two words could be part of a path."""
    return re.sub(r"(?<![\w/])\xa0+|\xa0+(?![\w/])", lambda run: " " * len(run[0]), text)


def _value(node: yaml.Node) -> str | list[str] | None:
    """The text as written. YAML's own typing would read 010 as 8 and a folder named `no` as false."""
    if isinstance(node, yaml.SequenceNode) and all(isinstance(item, yaml.ScalarNode) for item in node.value):
        return [item.value for item in node.value]
    if isinstance(node, yaml.ScalarNode):
        return None if node.tag.endswith(":null") else node.value
    raise TrainerError("expected a value or a list of values")


def read_config(path: Path) -> dict[str, str | list[str] | None]:
    """Checked values by flag name."""
    text = _with_plain_spaces(read_text(path))
    if not text.strip():  # a failed download or export must not start a run with the defaults
        raise TrainerError(f"{path}: the file is empty")
    try:
        root = yaml.compose(text, yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or str(error).splitlines()[0]
        raise TrainerError(f"{path}{f', line {mark.line + 1}' if mark else ''}: not valid YAML: {problem}") from None
    if root is not None and not isinstance(root, yaml.MappingNode):
        raise TrainerError(f"{path}: expected lines such as `LR: 1e-3`")
    flags = {}
    for key, value in root.value if root else []:
        try:
            flag = str(_value(key)).removeprefix("--")
            if flag in flags:
                raise TrainerError(f"{flag} is given twice")
            flags[flag] = _value(value)
            if flags[flag] is None and flag in NAMES and getattr(Settings(), NAMES[flag]) is not None:
                raise TrainerError(f"{flag} has no value")
            Settings.from_flags({flag: flags[flag]})
        except TrainerError as error:
            raise TrainerError(f"{path}, line {key.start_mark.line + 1}: {error}") from None
    return flags
