"""The options that the user gives an engine, and the values that it is sent."""

from collections.abc import Iterable, Mapping
from contextlib import suppress

import chess.engine

from cudatrainer.errors import TrainerError
from cudatrainer.support.values import switch


def _is_what_a_game_does(name: str, value: str, has_chess960: bool) -> bool:
    """For the options that python-chess sets by itself before each search."""
    with suppress(ValueError):
        if name == "ponder":
            return not switch(value)
        if name == "uci_chess960":
            return switch(value) or not has_chess960
    return (name, value.lower()) in (("multipv", "1"), ("uci_variant", "chess"), ("uci_variant", "standard"))


def options_from(levels: Iterable[Iterable[str]], net_option: str, has_chess960: bool) -> dict[str, str]:
    """Takes lists of NAME=VALUE texts, of which a later one overrides. UCI does not tell upper from lower case."""
    options = chess.engine.UciOptionMap[str]()
    for assignments in levels:
        options.update(_assigned(assignments, net_option, has_chess960))
    return dict(options)


def _assigned(assignments: Iterable[str], net_option: str, has_chess960: bool) -> dict[str, str]:
    options = chess.engine.UciOptionMap[str]()
    for assignment in assignments:
        name, _, value = map(str.strip, assignment.partition("="))
        if name.lower() == net_option.lower():
            raise TrainerError(f"--option {assignment}: that option gets the nets that the command names; leave it out")
        if name.lower() not in chess.engine.MANAGED_OPTIONS:
            if options.setdefault(name, value) != value:
                raise TrainerError(f"--option {name} is given twice with different values, but takes only one")
        elif not _is_what_a_game_does(name.lower(), value, has_chess960):
            raise TrainerError(
                f"--option {assignment}: a game searches one line, does not ponder, and plays chess or Chess960 "
                "as its openings are; leave it out"
            )
    return dict(options)


def typed(options: Mapping[str, str], offered: Mapping[str, chess.engine.Option]) -> dict[str, str | bool]:
    """Switches become booleans, since python-chess takes any text but `false` for true."""
    values: dict[str, str | bool] = dict(options)
    for name, text in options.items():
        if name in offered and offered[name].type == "check":
            try:
                values[name] = switch(text)
            except ValueError as error:
                raise TrainerError(f"--option {name}: expected {error}, not {text!r}") from None
    return values
