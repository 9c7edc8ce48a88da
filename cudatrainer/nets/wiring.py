"""The `reads` of a dense layer and the `output` of a net, as an architecture file spells them.

An entry is a sum of terms, such as `CReLU L2 0-31 + square L1`. A layer joins its entries, and the output adds them.
"""

import re
from collections.abc import Iterator, Sequence

from kernels.activations import ACTIVATIONS, GATED, NONE
from kernels.links import Link

DUAL, GATE = "dual", "gate"
WORDS = *(word for word in ACTIVATIONS if word != NONE), DUAL, GATE
TERM = re.compile(r"([+-]?)\s*(?:(?!L[0-9])([A-Z]+)\s+)?L([0-9])(?:\s+([0-9]{1,4})(?:\s*-\s*([0-9]{1,4}))?)?\s*", re.I)
EXAMPLE = "terms such as `CReLU L1`, `square L1 0-14` or `-L1 31`, with + or - between those that are added"
MOST_TERMS = 64


def term_links(word: str, source: int, first: int, length: int, sign: int = 1) -> list[Link]:
    """Each has its place within the term."""
    if word == DUAL:
        return [Link(source, first, length, "CReLU", 0, sign), Link(source, first, length, "square", length, sign)]
    if word != GATE:
        return [Link(source, first, length, word, 0, sign)]
    if length % 2:
        raise ValueError(
            f"an even number of outputs for a gate, whose second half multiplies its first (it has {length})"
        )
    return [Link(source, first, length // 2, GATED, 0, sign, gate=length // 2)]


def _terms(entry: str, outputs: Sequence[int]) -> Iterator[list[Link]]:
    at, words = 0, {word.lower(): word for word in (*WORDS, NONE)}
    while at < len(entry) or not at:
        if not (found := TERM.match(entry, at)) or (at and not found[1]):
            raise ValueError(EXAMPLE)
        sign, word, layer, first, last = found.groups()
        if (word := (word or NONE).lower()) not in words:
            raise ValueError(f"no activation, or {' or '.join(WORDS)}")
        if not 1 <= int(layer) <= len(outputs):
            raise ValueError(f"an earlier layer, up to L{len(outputs)}")
        count, at = outputs[int(layer) - 1], found.end()
        begin, end = (int(first), int(last or first) + 1) if first else (0, count)
        if not begin < end <= count:
            raise ValueError(f"a rising range within L{layer}'s outputs, 0-{count - 1}")
        yield term_links(words[word], int(layer) - 1, begin, end - begin, -1 if sign == "-" else 1)


def _length(links: Sequence[Link]) -> int:
    return max((link.place + link.length for link in links), default=0)


def joined_links(value: object, outputs: Sequence[int]) -> list[Link]:
    """`outputs` are those of the earlier layers. It raises ValueError with what it expected."""
    links = list[Link]()
    for entry in value if isinstance(value, list) else [value]:
        terms, place = list(_terms(str(entry).strip(), outputs)), _length(links)
        if len(lengths := list(dict.fromkeys(map(_length, terms)))) > 1:
            raise ValueError(
                f"equally many values in terms that are added (`{entry}` has {lengths[0]} and {lengths[1]})"
            )
        links += [link._replace(place=place + link.place) for term in terms for link in term]
        if len(links) > MOST_TERMS:
            raise ValueError(f"at most {MOST_TERMS} terms")
    if not links:
        raise ValueError(EXAMPLE)
    return links


def summed_links(value: object, outputs: Sequence[int]) -> list[Link]:
    """The same with every value added to the first place."""
    links = joined_links(value, outputs)
    if sum(link.length for link in links) > MOST_TERMS:
        raise ValueError(f"at most {MOST_TERMS} values")
    return [link._replace(first=link.first + k, length=1, place=0) for link in links for k in range(link.length)]


def _term_of(link: Link) -> str:
    word, last = GATE if link.gate else link.activation, link.first + link.length + link.gate - 1
    return f"{'-' if link.sign < 0 else '+'} {word} L{link.source + 1} {link.first}-{last}"


def spelled(value: object, outputs: Sequence[int]) -> list[str]:
    """One spelling for all that mean the same, since an architecture is named by a hash of its values."""
    joined_links(value, outputs)
    entries = []
    for entry in value if isinstance(value, list) else [value]:
        terms = _terms(str(entry).strip(), outputs)
        texts = (_term_of(first._replace(activation=DUAL) if second else first) for first, *second in terms)
        entries.append(" ".join(texts).removeprefix("+ ").replace(f"{NONE} ", ""))
    return entries
