"""What listed tables and PSQT add to a C header."""

from collections.abc import Iterator

from cudatrainer.formats.c_layers import indented, loop
from kernels.spec import Topology

BOARD_VIEW = """\
/* These further inputs are found anew for each evaluation. That is simple; an engine will want to update them instead.
 * They take the board as one side sees it: its own pieces are 0 to 5. */
static inline void nnue_view(const nnue_state *state, int side, int board[64]) {
    for (int square = 0; square < 64; square++) board[square] = -1;
    for (int piece = 0; piece < 12; piece++)
        for (int square = 0; square < 64; square++)
            if (state->squares[piece] >> square & 1) {
                int seen = nnue_feature(side, state->kings[side], piece, square) % 768;
                board[seen % 64] = seen / 64;
            }
}"""


def listing_functions(topology: Topology) -> Iterator[str]:
    if topology.has_lists:
        yield BOARD_VIEW
    yield from (table.inputs.c_text(f"nnue_{table.name.lower()}_rows") for table in topology.tables if table.inputs)


def psqt_parts(topology: Topology) -> dict[str, str]:
    """Lines of the template, which are empty without PSQT."""
    columns, added = topology.output_buckets, "state->psqt[side][b] += (uint32_t)sign * net->ft_psqt[feature][b];"
    parts = {
        "psqt_state": f"\n    uint32_t psqt[2][{columns}]; /* of the pieces, by side and output bucket */",
        "psqt_change": f"\n        {loop('b', columns)} {added}",
        "psqt_start": "\n    uint32_t psqt = 0; /* that of the side to move, less the other's */",
    }
    return parts if topology.psqt else dict.fromkeys(parts, "")


def _accumulators(topology: Topology) -> Iterator[str]:
    if topology.psqt:
        yield from ("uint32_t sign = is_other ? -1 : 1;", "psqt += sign * state->psqt[side][bucket];")
    if topology.has_lists:
        yield "int16_t a[NNUE_WIDTH];"
        yield f"int board[64], rows[{max(each.max_active for each in topology.input_sets)}];"
        yield from ("memcpy(a, state->accumulators[side], sizeof(a));", "nnue_view(state, side, board);")
    else:
        yield "const int16_t *a = state->accumulators[side];"
    for name in (table.name.lower() for table in topology.tables[1:]):
        yield f"for (int k = nnue_{name}_rows(board, rows); k--;) {{"
        yield f"    for (int i = 0; i < NNUE_WIDTH; i++) a[i] = (int16_t)(a[i] + net->{name}_weights[rows[k]][i]);"
        if topology.psqt:
            yield f"    psqt += sign * net->{name}_psqt[rows[k]][bucket];"
        yield "}"
    if topology.perspectives == 1:
        yield "if (is_other) break; /* L1 reads only the side to move */"


def accumulators(topology: Topology) -> Iterator[str]:
    """The statements that give `a` for one side, and add up PSQT."""
    return indented(_accumulators(topology))
