"""Records made to order."""

from cudatrainer.board.fen import parse_fens
from cudatrainer.board.records import as_fields

# 22 pieces, a clock of 0 and a late move: no skip rule touches it.
KEPT = "r3k2r/ppp2ppp/2n1b3/8/8/2N1B3/PPP2PPP/R3K2R w - - 0 30"


def records_of(fen=KEPT, count=1, **fields):
    records = parse_fens([fen]).repeat(count, axis=0)
    for name, value in fields.items():
        as_fields(records)[name] = value
    return records
