"""Chess: the packed position with its labels, bitboards, moves and FENs."""
