"""The launchers of `kernels.launchers` as threaded SIMD code.

FT tables are stored tile by tile, 16 pairs wide, so that one bucket's rows of a tile are contiguous and stay
in the first two cache levels. A task owns its outputs and sums in a fixed order, so results do not depend on
the number of threads.
"""
