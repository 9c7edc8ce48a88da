"""Finds the commands that the README and the manual print, and runs them in bash as a reader would."""

import os
import re
import subprocess
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from tests.support import ROOT

FIRST_PAGE = "docs/start.md"  # it needs Stockfish, and has a test of its own
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
PRINTED = re.compile(FENCED.pattern + r"|`([^`\n]+)`", FENCED.flags)
PROMPTED = re.compile(r"^\$ ((?:.*\\\n)*.*)\n(error:)?", re.MULTILINE)
ABBREVIATION = re.compile(r"`(\w+)` (?:stands )?for `(bin/utils [^`]+)`")

# `bin/utils` hands its arguments to the test's process, which has the kernels loaded. Other programs are stand-ins.
PRELUDE = r"""
set -euo pipefail
bin/utils() {
    cat > "$BOX/in"
    printf '%s\0' "$@" > "$BOX/arguments"
    echo >&"$ASK"
    read -r status <&"$ANSWER"
    cat "$BOX/out"
    return "$status"
}
bin/test() { :; }
generate() { cat positions.txt; }
mpiexec() { shift 2; "$@"; }
srun() { shift; "$@"; }
"""


class Example(NamedTuple):
    page: str
    text: str
    is_python: bool = False
    fails: bool = False  # the page shows its error


def pages():
    """In the order in which the README's table of commands leads to them."""
    table = (ROOT / "README.md").read_text().partition("## Commands")[2]
    linked = dict.fromkeys(re.findall(r"\((docs/\w+\.md)", table))
    assert linked.keys() == {f"docs/{page.name}" for page in ROOT.glob("docs/*.md")}
    return ["README.md", *(page for page in linked if page != FIRST_PAGE)]


def _inline(page, code, abbreviations, number):
    """Without its optional parts. A command that the page abbreviates is a run of its own each time."""
    code = code.replace("\\|", "|")
    for word, meaning in abbreviations.items():
        code = re.sub(rf"(^|\| ){word} ", rf"\g<1>{meaning.replace('NAME', f'run-{number}')} ", code)
    if re.search(r"(^|\| )bin/utils \w", code) and code not in abbreviations.values():
        yield Example(page, re.sub(r" \[.*?\]", "", code))


def examples_of(page):
    text = (ROOT / page).read_text()
    abbreviations = dict(ABBREVIATION.findall(text))
    for number, (language, block, code) in enumerate(PRINTED.findall(text)):
        if code:
            yield from _inline(page, code, abbreviations, number)
        elif language == "python":
            yield Example(page, block, is_python=True)
        elif language == "text":
            yield from (Example(page, line, fails=bool(error)) for line, error in PROMPTED.findall(block))
        elif re.search(r"^[^#\n]*bin/utils", block, re.MULTILINE):
            yield Example(page, block)


def with_flags(arguments, added):
    """`added` has flags with one value each, which take the place of the command's own."""
    for flag in set(added[::2]) & set(arguments):
        arguments = arguments[: arguments.index(flag)] + arguments[arguments.index(flag) + 2 :]
    return [*arguments, *added]


@contextmanager
def _reading(path):
    """Makes the file this process's standard input."""
    before = os.dup(0)
    try:
        with open(path) as file, mock.patch("sys.stdin", file):
            os.dup2(file.fileno(), 0)
            yield
    finally:
        os.dup2(before, 0)
        os.close(before)


def run_in_bash(script, box: Path, utils):
    """Returns bash's status. `utils` is given each command's arguments, and returns its outcome."""
    (asked, ask), (answer, answers) = os.pipe(), os.pipe()
    variables = os.environ | {"BOX": str(box), "ASK": str(ask), "ANSWER": str(answer)}
    arguments = ["bash", "-c", PRELUDE + script]
    with subprocess.Popen(arguments, stdin=subprocess.DEVNULL, env=variables, pass_fds=(ask, answer)) as bash:
        os.close(ask), os.close(answer)
        with open(asked) as requests, open(answers, "w", buffering=1) as replies:
            for _ in requests:
                with _reading(box / "in"):
                    outcome = utils((box / "arguments").read_text().split("\0")[:-1])
                (box / "out").write_text(outcome.out)
                print(outcome.status, file=replies)
    return bash.returncode
