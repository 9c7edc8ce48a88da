"""The sizes that the kernels are built for. `nets/rules.py` holds an architecture against them."""

WIDTH_MULTIPLE = 8  # engines take whole vectors
MAX_WIDTH = 8192
MAX_BUCKETS = 32  # a block of CUDA's `update_ft` has eight warps, with four buckets each
MAX_OUTPUT_BUCKETS = 16  # the CPU's `update_ft` keeps a tile of every output bucket's L1 weights on its stack
MAX_L1_OUTPUTS = 32  # a CUDA thread keeps them in registers, for two positions
# The head keeps all the sums and inputs of at least four positions in a CUDA block's shared memory.
MAX_DENSE_LAYERS, MAX_OUTPUTS, MAX_INPUTS = 4, 128, 256
MAX_OWN_SETS, MAX_OWN_ACTIVE = 4, 256  # a CPU task lists 128 perspectives on its stack
MAX_LISTED_ROWS = 1 << 19  # of all listed tables; CUDA finds a weight by 32 bits
MAX_INPUT_SCALE = 1 << 24  # the activations in integers must not overflow int64
