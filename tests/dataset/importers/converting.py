"""convertData as the tests call it."""

from typing import NamedTuple

from tests.support import command


class Converted(NamedTuple):
    rows: list[str]  # of dumpData, without the header
    report: dict[str, str]
    warnings: list[str]


def attempt(folder, content, *flags, name="input.bin"):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return command("convertData", "--out", folder / "out.dat", "--noShuffle", *flags, folder / name)


def dump(path):
    outcome = command("dumpData", path)
    assert outcome.status == 0, outcome.err
    return outcome.out.splitlines()[1:]


def convert(folder, content, *flags, name="input.bin"):
    outcome = attempt(folder, content, *flags, name=name)
    assert outcome.status == 0, outcome.err
    report = dict(line.split(": ") for line in outcome.out.splitlines())
    return Converted(dump(folder / "out.dat"), report, outcome.err.splitlines())
