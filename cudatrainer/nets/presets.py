"""The architectures that `--arch` names. The networks and their files are Caissa's."""

from dataclasses import replace

from cudatrainer.nets.architecture import Architecture, by_material
from cudatrainer.nets.inputs import PieceSquares
from cudatrainer.nets.layout import Field, Layout
from kernels.spec import Activation, Dense, Factorizer, Quantization

# fmt: off
EVERY_KING_SQUARE = (
#    a   b   c   d
     0,  1,  2,  3,  # the own first rank
     4,  5,  6,  7,
     8,  9, 10, 11,
    12, 13, 14, 15,
    16, 17, 18, 19,
    20, 21, 22, 23,
    24, 25, 26, 27,
    28, 29, 30, 31,
)
# fmt: on

# The engine multiplies two accumulators of up to 255 and shifts by 9, so an activation of 1 is about 127 from there on.
ACTIVATION_ONE = 255 * 255 / 512
OUTPUT_SCALE = 262144
FT = Quantization("int16", scale=255, clip=6)
HIDDEN_WEIGHTS = Quantization("int8", scale=64, clip=127 / 64)
HIDDEN_BIASES = Quantization("int32", scale=64 * ACTIVATION_ONE, clip=64)
OUTPUT_WEIGHTS = Quantization("int16", scale=OUTPUT_SCALE / ACTIVATION_ONE, clip=32767 * ACTIVATION_ONE / OUTPUT_SCALE)
OUTPUT_BIASES = Quantization("int32", scale=OUTPUT_SCALE, clip=64)

# Release 2.0.
CAISSA_15 = Architecture(
    name="caissa-15",
    pieces=PieceSquares("FT", EVERY_KING_SQUARE, weights=FT, biases=FT, factorizer=Factorizer(clip=0.99)),
    width=1536,
    activation=Activation.PAIRWISE,
    dense=(
        Dense("L1", 16, Activation.CRELU, HIDDEN_WEIGHTS, HIDDEN_BIASES),
        Dense("L2", 32, Activation.CRELU, HIDDEN_WEIGHTS, HIDDEN_BIASES),
        Dense("L3", 1, Activation.NONE, OUTPUT_WEIGHTS, OUTPUT_BIASES),
    ),
    variant_table=by_material(lambda pieces, has_queen: (pieces - 2) // 4),
    eval_scale=174,
    ten_to_one=400,
    layout=Layout(
        version=15,
        shared=(Field("FT weights"), Field("FT biases")),
        per_variant=(
            Field("L1 weights", run=4),
            Field("L1 biases"),
            Field("L2 weights", run=4),
            Field("L2 biases"),
            Field("L3 weights"),
            Field("L3 biases"),
        ),
    ),
)

# The main branch. Its layout is inferred from its author's description.
CAISSA_17 = replace(
    CAISSA_15,
    name="caissa-17",
    variant_table=by_material(lambda pieces, has_queen: 2 * ((pieces - 2) // 4) + has_queen),
    layout=replace(CAISSA_15.layout, version=17),
)

# Each needs a layout version of its own, by which its nets are recognised.
PRESETS = {preset.name: preset for preset in (CAISSA_15, CAISSA_17)}
DEFAULT_PRESET = CAISSA_15
