"""YAML configs: a mapping from the flags' names to their values."""

from pathlib import Path

import yaml

from cudatrainer.errors import TrainerError
from cudatrainer.settings import NAMES, Settings
from cudatrainer.support.text import read_text
from cudatrainer.support.yaml_text import parse_yaml, value_of


def read_config(path: Path) -> dict[str, str | list[str] | None]:
    """Checked values by flag name."""
    root = parse_yaml(read_text(path), path)
    if root is not None and not isinstance(root, yaml.MappingNode):
        raise TrainerError(f"{path}: expected lines such as `LR: 1e-3`")
    flags = {}
    for key, value in root.value if root else []:
        try:
            flag = str(value_of(key)).removeprefix("--")
            if flag in flags:
                raise TrainerError(f"{flag} is given twice")
            flags[flag] = value_of(value)
            if flags[flag] is None and flag in NAMES and getattr(Settings(), NAMES[flag]) is not None:
                raise TrainerError(f"{flag} has no value")
            Settings.from_flags({flag: flags[flag]})
        except TrainerError as error:
            raise TrainerError(f"{path}, line {key.start_mark.line + 1}: {error}") from None
    return flags
