"""Tells the user how a start differs from the checkpoint that it takes."""

from cudatrainer.board.records import RECORD
from cudatrainer.dataset.files import FOREIGN_MARK
from cudatrainer.runs.identity import FINGERPRINT_KEYS, anchored, as_text, differences
from cudatrainer.runs.state import RunState
from cudatrainer.settings import OPTIONS, Kind

DATA_NAMES = {"data": "data", "validation_data": "validationData"}


def _amount(fingerprint: str) -> str:
    files, size, *_ = (*fingerprint.split(":"), "")
    if not size.isdecimal():
        return "none"
    amount = (
        f"{int(size):,} bytes" if fingerprint.endswith(FOREIGN_MARK) else f"{int(size) // RECORD.itemsize:,} positions"
    )
    return f"{amount} in {files} file{'s' if files != '1' else ''}"


def _data_change(name: str, states: tuple[RunState, RunState], fingerprints: tuple[str, str]) -> str:
    places = [as_text(getattr(anchored(state.recorded_settings()), name)) or "in the data" for state in states]
    amounts = list(map(_amount, fingerprints))
    if places[0] == places[1]:
        change = f"{amounts[0]} -> {amounts[1]}" if amounts[0] != amounts[1] else "other records, and as many"
        return f"{DATA_NAMES[name]} {places[0]}: {change}"
    old, new = (
        f"{place} ({amount})" if amount != "none" else amount for place, amount in zip(places, amounts, strict=True)
    )
    return f"{DATA_NAMES[name]} {old} -> {new}"


def recipe_changes(old: RunState, new: RunState) -> list[str]:
    before, after = old.identity(), new.identity()
    recipe = [option.flag for option in OPTIONS.values() if option.kind == Kind.RECIPE]
    for each in (before, after):
        each["trainingLength"] = (
            f"{float(each['trainingLength']) * 1000:.9g}M"
            if float(each["trainingLength"]) < 1
            else each["trainingLength"]
        )
    changes = differences(before, {flag: after[flag] for flag in recipe if flag in after})
    for name, key in zip(DATA_NAMES, FINGERPRINT_KEYS, strict=True):
        if before[key] != after[key]:
            changes.append(_data_change(name, (old, new), (before[key], after[key])))
    return changes
