"""What a net can see of a position besides its pieces, and the orders in which a file can keep the pieces' rows.

An input set is one file, which serves both devices and the C header. It is named here, and written once more,
independently, in diagnostics/reference_inputs.py.
"""

from kernels.inputs.merged_kings import MergedKings
from kernels.inputs.pawn_pairs import PawnPairs
from kernels.inputs.threats import Threats

# By the name of their table in an architecture file. A device keeps the tables end to end, in this order.
INPUT_SETS = {"TI": Threats, "PP": PawnPairs}
ROW_ORDERS = {"merged-kings": MergedKings("PNBRQKpnbrq"), "HalfKAv2_hm": MergedKings("PpNnBbRrQqK", flip=7)}
