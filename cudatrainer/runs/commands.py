"""How a command is recognised when it is given again.

Its start file may have moved since, or have been replaced, so it has two forms: by that file's path and by its content.
"""

import hashlib
from contextlib import suppress
from typing import NamedTuple

from cudatrainer.runs.identity import RESUME_KEYWORDS, Identity

SOURCE_FLAGS = "net", "resume"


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

    def is_among(self, known: list[Identity]) -> bool:
        return any(form in known for form in self)

    def has_source_among(self, known: list[Identity]) -> bool:
        """Whether one of them began from a file with the same content, whatever its other options were."""
        return any(all(other.get(flag) == self.by_content.get(flag) for flag in SOURCE_FLAGS) for other in known)

    def add_to(self, known: list[Identity]) -> None:
        for form in self:
            if form not in known:
                known.append(form)
