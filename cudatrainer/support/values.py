"""Checked values. Each parser takes text or a Python value, and raises ValueError with what it expected."""

import math
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from decimal import Decimal
from fractions import Fraction
from typing import Any, cast

Parser = Callable[[object], Any]

SUFFIXES = {"": 1, "K": 10**3, "M": 10**6, "B": 10**9}
MAX_COUNT = 10**18
AUTO = "auto"
FITTED_SCALES = _, STOCKFISHS_UNITS = AUTO, "stockfish"


def number(low: float, high: float, *, above: bool = False, below: bool = False) -> Parser:
    """A float from `low` to `high`. `above` and `below` leave out the ends."""
    expected = f"a number in {'(' if above else '['}{low:g}, {high:g}{')' if below else ']'}"

    def parse(value: object) -> float:
        try:
            parsed = math.nan if isinstance(value, bool) else float(cast(str, value))
        except (TypeError, ValueError, OverflowError):
            raise ValueError(expected) from None
        if not low <= parsed <= high or (above and parsed == low) or (below and parsed == high):
            raise ValueError(expected)
        return parsed

    return parse


def ratio(low: float, high: float) -> Parser:
    """A number, or an exact product and quotient of some, such as 127 * 255 / 16384."""
    expected = f"a number from {low:g} to {high:g}, or a product or quotient such as 127 / 64"

    def parse(value: object) -> float:
        first, *others = re.split(r"([*/])", str(value))
        try:
            exact = Fraction(float(first))
            for operator, operand in zip(others[:16:2], others[1::2], strict=True):
                exact *= Fraction(float(operand)) ** (1 if operator == "*" else -1)
            return number(low, high)(exact)
        except (ValueError, ArithmeticError):
            raise ValueError(expected) from None

    return parse


def integer(low: int, high: int, multiple: int = 1) -> Parser:
    def parse(value: object) -> int:
        text = str(value).strip()
        if not re.fullmatch(r"[+-]?[0-9]{1,20}", text) or not low <= int(text) <= high or int(text) % multiple:
            kind = f"a multiple of {multiple}" if multiple > 1 else "a whole number"
            raise ValueError(f"{kind} from {low} to {high}")
        return int(text)

    return parse


def count(low: int = 1, high: int = MAX_COUNT) -> Parser:
    """A number of positions, such as 2097152, 1e6, 500K, 2.5M or 10B."""

    def parse(value: object) -> int:
        found = re.fullmatch(r"([0-9]+(?:\.[0-9]*)?|\.[0-9]+)(E\+?[0-9]{1,2})? ?([KMB]?)", str(value).strip().upper())
        parsed = Decimal(found[1] + (found[2] or "")) * SUFFIXES[found[3]] if found else None
        if parsed is None or not low <= parsed <= high or parsed % 1:
            limits = f"from {low}" + (f" to {high:,}" if high < MAX_COUNT else " up")
            raise ValueError(f"a whole number of positions {limits}, such as 4096, 500K, 2.5M or 10B")
        return int(parsed)

    return parse


def billions_or_count(value: object) -> float:
    """In billions. That is what a bare number counts; one with K, M or B counts positions."""
    try:
        is_count = str(value).strip().upper().endswith(("K", "M", "B"))
        return float(Decimal(count()(value)).scaleb(-9)) if is_count else number(0, 1e9, above=True)(value)
    except ValueError:
        raise ValueError("billions of positions above 0, such as 150 or 0.5, or a count such as 2M") from None


def byte_size(value: object) -> int:
    """Such as 512M, 1.5G or 2GiB, in powers of 1024."""
    found = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]*)?) ?([KMGT]?)(?:I?B)?", str(value).strip().upper())
    size = int(Decimal(found[1]) * 1024 ** " KMGT".index(found[2] or " ")) if found else 0
    if not 1 << 14 <= size <= 1 << 44:
        raise ValueError("a size from 16K to 16T, such as 512M or 2G")
    return size


def switch(value: object) -> bool:
    text = str(value).strip().lower()
    if text not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ValueError("true or false")
    return text in ("true", "yes", "on", "1")


def on_or_off(value: object) -> bool:
    """A switch whose flag takes the word, and has no --no- form."""
    try:
        return switch(value)
    except ValueError:
        raise ValueError("on or off") from None


def _items(value: object, separators: str) -> list[str]:
    """The value is a list, or its text, which is `none` if it has none."""
    is_list = isinstance(value, Iterable) and not isinstance(value, str)
    items = cast(Iterable[object], value) if is_list else re.split(separators, str(value))
    texts = [str(item).strip() for item in items]
    return [] if [text.lower() for text in texts] in (["none"], [""]) else texts


def integers(low: int, high: int) -> Parser:
    """A set, as a sorted tuple. Its text is such as 0,1,14,15, or `none`."""

    def parse(value: object) -> tuple[int, ...]:
        try:
            return tuple(sorted(set(map(integer(low, high), filter(None, _items(value, r"[,\s]"))))))
        except ValueError:
            raise ValueError(f"whole numbers from {low} to {high} with commas between them, or none") from None

    return parse


def several(parse: Parser) -> Parser:
    """A list, as a tuple. Its text has commas between the values, or is `none`."""

    def parse_several(value: object) -> tuple[object, ...]:
        try:
            return tuple(map(parse, _items(value, "[,;]")))
        except ValueError as error:
            raise ValueError(f"values with commas between them, each {error}") from None

    return parse_several


def by_name(parse: Parser | None, example: str) -> Parser:
    """A mapping, or entries such as `L1=0.5`; without a parser, bare names. Equal settings give equal tuples."""

    def entry(text: str) -> str:
        name, equals, value = (part.strip() for part in text.lower().partition("="))
        if not re.fullmatch(r"\w{1,40}([. ]\w{1,40}){0,2}", name) or bool(equals) != bool(parse):
            raise ValueError(f"entries such as {example}, or none")
        return name.replace(" ", ".") + (f"={parse(value)!r}".removesuffix(".0") if parse else "")

    def parse_by_name(value: object) -> tuple[str, ...]:
        if isinstance(value, Mapping):
            value = [f"{name}={each}" for name, each in value.items()]
        entries = sorted(set(map(entry, _items(value, "[,;]"))))
        if len({each.partition("=")[0] for each in entries}) < len(entries):
            raise ValueError("each name once")
        return tuple(entries)

    return parse_by_name


def scale_or_auto(value: object) -> float | str:
    try:
        return AUTO if str(value).lower() == AUTO else number(0, 1000, above=True)(value)
    except ValueError as error:
        raise ValueError(f"{AUTO} or {error}") from None


def score_scale(value: object) -> float | str:
    try:
        return STOCKFISHS_UNITS if str(value).lower() == STOCKFISHS_UNITS else scale_or_auto(value)
    except ValueError as error:
        raise ValueError(f"{STOCKFISHS_UNITS} or {error}") from None


def word_of(names: Collection[str]) -> Parser:
    """One of the names, in any case."""

    def parse(value: object) -> str:
        for name in names:
            if name.lower() == str(value).lower():
                return name
        raise ValueError(" or ".join(names))

    return parse


def or_none(parse: Parser, word: str = "none") -> Parser:
    def parse_or_none(value: object) -> Any:
        try:
            return None if str(value).lower() == word else parse(value)
        except ValueError as error:
            raise ValueError(f"{word} or {error}") from None

    return parse_or_none


def matching(pattern: str, expected: str) -> Parser:
    def parse(value: object) -> str:
        if not isinstance(value, str) or not re.fullmatch(pattern, value):
            raise ValueError(expected)
        return value

    return parse


def path(value: object) -> str:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value) or "\0" in os.fspath(value):
        raise ValueError("a path")
    return os.path.expanduser(value)


def paths(value: object) -> tuple[str, ...]:
    return tuple(map(path, value)) if isinstance(value, list | tuple) else (path(value),)


def billions(positions: int) -> str:
    """Exactly, as in file names: 10B, 0.25B."""
    return f"{Decimal(positions).scaleb(-9).normalize():f}B"


def abbreviated(amount: float) -> str:
    """Roughly, for the console: 2.10M."""
    for suffix, unit in reversed(SUFFIXES.items()):
        if amount >= unit > 1:
            return f"{amount / unit:.2f}{suffix}"
    return f"{amount:.0f}"
