/* Reads lines of 64 pieces and the side to move, and prints raw and eval. It reaches each board from the one before
 * by incremental updates, wherever the header allows that, and says whether it did. */
#include "nnue.h"

static nnue_net net;

static int king_of(const int8_t *board, int side) { return (int)((const int8_t *)memchr(board, 5 + 6 * side, 64) - board); }

int main(int argc, char **argv) {
    int8_t board[64], before[64];
    nnue_state state;
    if (argc != 2 || !nnue_load(&net, argv[1])) return 3;
    for (int line = 0;; line++) {
        int number, black_to_move, refreshes = line == 0;
        for (int square = 0; square < 64; square++) {
            if (scanf("%d", &number) != 1) return 0;
            board[square] = (int8_t)number;
        }
        if (scanf("%d", &black_to_move) != 1) return 4;
        for (int side = 0; side < 2 && !refreshes; side++)
            refreshes = nnue_needs_refresh(side, king_of(before, side), king_of(board, side));
        if (refreshes) nnue_refresh(&net, &state, board);
        for (int square = 0; square < 64 && !refreshes; square++) {
            if (before[square] == board[square]) continue;
            if (before[square] >= 0) nnue_remove(&net, &state, before[square], square);
            if (board[square] >= 0) nnue_add(&net, &state, board[square], square);
        }
        memcpy(before, board, 64);
        printf("%d %d %d\n", (int)nnue_raw(&net, &state, black_to_move), nnue_evaluate(&net, &state, black_to_move), !refreshes);
    }
}
