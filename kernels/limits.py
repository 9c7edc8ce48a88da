"""The sizes that the kernels are built for. Each limit comes from a register, a word or a memory that is full.

`nets/rules.py` holds an architecture against them.
"""

L1_OUTPUTS = 16  # of a net with three dense layers
L2_OUTPUTS = 32
L2_WEIGHTS = L1_OUTPUTS * L2_OUTPUTS
L2_SIZE = L2_WEIGHTS + L2_OUTPUTS  # of one variant, with the biases
L3_SIZE = L2_OUTPUTS + 1
WIDTH_MULTIPLE = 32
MAX_WIDTH = 8192
MAX_BUCKETS = 32  # a block of CUDA's `update_ft` has eight warps, with four buckets each
MAX_VARIANTS = 16  # the CPU's `update_ft` keeps a tile of every variant's L1 weights on its stack
MAX_FT_SCALE = 32767  # accumulators are int16
