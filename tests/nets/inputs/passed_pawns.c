/* What an engine supplies for data/inputs/passed-pawns.yaml. */
#include <stdint.h>
#include <stdlib.h>

int nnue_own_passed_pawns(const uint64_t own[6], const uint64_t enemy[6], int *rows) {
    int count = 0;
    for (int row = 0; row < 128; row++) {
        int is_enemy = row / 64, at = row % 64, is_passed = (is_enemy ? enemy : own)[0] >> at & 1;
        for (int other = 0; other < 64; other++)
            if ((is_enemy ? own : enemy)[0] >> other & 1 && abs(other % 8 - at % 8) < 2)
                is_passed &= is_enemy ? other / 8 >= at / 8 : other / 8 <= at / 8;
        if (is_passed) rows[count++] = row;
    }
    return count;
}
