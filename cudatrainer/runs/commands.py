"""How a command is recognised when it is given again.

Its start file may have moved since, or have been replaced, so it has two forms: by that file's path and by its content.
Its data is stored as a mark, which has both in one.
"""

import hashlib
from contextlib import suppress
from typing import NamedTuple

from cudatrainer.runs.identity import FINGERPRINT_KEYS, RESUME_KEYWORDS, Identity, digest, is_same_data

SOURCE_FLAGS = "net", "resume"
# Which of the two marks a key holds. A plain resume stores its data under the flags.
DATA_KEYS = {"data": 0, "validationData": 1} | {key: which for which, key in enumerate(FINGERPRINT_KEYS)}


def _is_same(one: Identity, other: Identity) -> bool:
    return one.keys() == other.keys() and all(
        is_same_data(value, other[key]) if key in DATA_KEYS else value == other[key] for key, value in one.items()
    )


def follow_data(known: list[Identity], old_marks: list[str], new_marks: list[str]) -> None:
    """Brings the commands up to date with data that has moved or grown."""
    for command in known:
        for key in DATA_KEYS.keys() & command.keys():
            old, new = old_marks[DATA_KEYS[key]], new_marks[DATA_KEYS[key]]
            if is_same_data(command[key], old) and is_same_data(old, new):
                command[key] = new


class Command(NamedTuple):
    by_path: Identity
    by_content: Identity  # the same, if there is no file to read

    @classmethod
    def of(cls, options: Identity) -> "Command":
        contents = {}
        for flag in SOURCE_FLAGS:
            if options.get(flag, "") not in ("", *RESUME_KEYWORDS):
                with suppress(OSError), open(options[flag], "rb") as file:
                    contents[flag] = f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()[:16]}"
        return cls(options, options | contents)

    def run_id_with(self, data: Identity) -> str:
        """The id of the run that it begins, or would have begun with these fingerprints."""
        return digest(self.by_content | data)

    def marked(self, marks: list[str]) -> "Command":
        """With marks in place of its fingerprints."""
        data = {key: marks[which] for key, which in DATA_KEYS.items() if key in self.by_path}
        return Command(self.by_path | data, self.by_content | data)

    def is_among(self, known: list[Identity]) -> bool:
        return any(_is_same(form, other) for form in self for other in known)

    def has_source_among(self, known: list[Identity]) -> bool:
        """Whether one of them began from a file with the same content, whatever its other options were."""
        return any(all(other.get(flag) == self.by_content.get(flag) for flag in SOURCE_FLAGS) for other in known)

    def add_to(self, known: list[Identity]) -> None:
        for form in self:
            if form not in known:
                known.append(form)
