"""FT weights as chess boards: a row for each neuron, a board for each piece."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from cudatrainer.analysis.drawing import FAINT, blank_figure
from cudatrainer.nets.architecture import Architecture
from cudatrainer.nets.model import PackedNet
from kernels.spec import BUCKET_ROWS

if TYPE_CHECKING:
    from matplotlib.figure import Figure

KINDS = "pawn", "knight", "bishop", "rook", "queen", "king"
PIECES = [f"{side} {kind}" for side in ("own", "enemy") for kind in KINDS]
GLYPHS = "\u2659\u2658\u2657\u2656\u2655\u2654\u265f\u265e\u265d\u265c\u265b\u265a"
OWN_PAWN, OWN_KING, ENEMY_PAWN, ENEMY_KING = 0, 5, 6, 11
DEFAULT_NEURONS = 8
# A board's left edge, in squares.
EDGES = [9 * piece + (piece >= ENEMY_PAWN) for piece in range(len(PIECES))]
SQUARE, LEFT, RIGHT, TOP, BOTTOM = 0.108, 1.25, 0.25, 1.3, 0.85  # inches


def possible_squares(king_squares: Sequence[int]) -> NDArray[np.bool_]:
    """[piece][rank][file] in the bucket of those squares. The weights of the other squares are never trained."""
    by_king = np.ones((len(king_squares), len(PIECES), 8, 8), bool)
    for possible, square in zip(by_king, king_squares, strict=True):
        rank, file = divmod(square, 8)
        possible[OWN_PAWN, ::7] = possible[ENEMY_PAWN, ::7] = possible[OWN_KING] = False
        possible[ENEMY_KING, max(rank - 1, 0) : rank + 2, max(file - 1, 0) : file + 2] = False
        possible[:, rank, file] = np.arange(len(PIECES)) == OWN_KING
    return np.logical_or.reduce(by_king)


def board_weights(net: PackedNet, bucket: int) -> NDArray[np.float64]:
    """[neuron][piece][rank][file], with NaN where the piece cannot stand."""
    topology = net.architecture.topology
    rows = net[topology.table_layers[0].weights.name][0, bucket * BUCKET_ROWS : (bucket + 1) * BUCKET_ROWS]
    boards = rows.T.reshape(-1, len(PIECES), 8, 8) / topology.ft.weights.scale
    return np.where(possible_squares(topology.ft.king_squares[bucket]), boards, np.nan)


def _king_places(architecture: Architecture, bucket: int) -> str:
    def named(squares: Iterable[int]) -> str:
        return " ".join(f"{'abcdefgh'[square % 8]}{square // 8 + 1}" for square in squares)

    squares = architecture.topology.ft.king_squares[bucket]
    if architecture.topology.ft.buckets == 1:
        return "any square"
    mirrored = f" or, mirrored, {named(square ^ 7 for square in squares)}" if architecture.pieces.is_mirrored else ""
    return named(squares) + mirrored


def boards_figure(net: PackedNet, name: str, bucket: int, neurons: Sequence[int] | None) -> "Figure":
    """Without `neurons`, those whose weights vary most."""
    from matplotlib import colormaps
    from matplotlib.patches import Rectangle

    weights = board_weights(net, bucket)
    neurons = neurons or np.argsort(-np.nanstd(weights, axis=(1, 2, 3)), kind="stable")[:DEFAULT_NEURONS].tolist()
    columns, rows = EDGES[-1] + 8, 9 * len(neurons) - 1
    width, height = LEFT + SQUARE * columns + RIGHT, TOP + SQUARE * rows + BOTTOM
    figure = blank_figure(width, height)
    axes = figure.add_axes((LEFT / width, BOTTOM / height, SQUARE * columns / width, SQUARE * rows / height))
    colours = colormaps["RdBu_r"].with_extremes(bad=(0, 0, 0, 0))
    ft = net.architecture.topology.table_layers[0]
    biases = net.of_layer(ft)[1][0, 0] / ft.weights.quantization.scale

    mosaic = np.full((rows, columns), np.nan)
    for index, neuron in enumerate(neurons):
        bottom, largest = rows - 8 - 9 * index, np.nanmax(np.abs(weights[neuron]))
        for edge, board in zip(EDGES, weights[neuron], strict=True):
            mosaic[bottom : bottom + 8, edge : edge + 8] = board / (largest or 1)
            axes.add_patch(Rectangle((edge, bottom), 8, 8, facecolor="#c9c9c9", zorder=0))
            axes.add_patch(Rectangle((edge, bottom), 8, 8, fill=False, edgecolor=FAINT, linewidth=0.6, clip_on=False))
        for rank in range(8):
            axes.text(columns + 0.5, bottom + rank + 0.4, str(rank + 1), va="center", fontsize=7, color=FAINT)
        notes = f"bias {biases[neuron]:+.3f}\nscale \u00b1{largest:.2f}"
        axes.text(-1, bottom + 5.2, f"neuron {neuron}", ha="right", fontsize=9.5, weight="bold")
        axes.text(-1, bottom + 4.4, notes, ha="right", va="top", fontsize=8, color=FAINT)
    image = axes.imshow(mosaic, colours, vmin=-1, vmax=1, origin="lower", extent=(0, columns, 0, rows), zorder=0.5)
    image.set_interpolation("nearest")
    for edge, piece, glyph in zip(EDGES, PIECES, GLYPHS, strict=True):
        axes.text(edge + 4, rows + 2.6, glyph, ha="center", fontsize=17)
        axes.text(edge + 4, rows + 0.8, piece, ha="center", fontsize=8.5)
        for file, letter in enumerate("abcdefgh"):
            axes.text(edge + file + 0.5, -1.3, letter, ha="center", fontsize=7, color=FAINT)
    axes.set_axis_off()

    squares = _king_places(net.architecture, bucket)
    figure.text(0.15 / width, 1 - 0.35 / height, f"FT weights of {name}", fontsize=13, weight="bold")
    caption = f"King bucket {bucket}: the own king on {squares}. Own pawns move up. Grey: the piece cannot stand there."
    figure.text(0.15 / width, 1 - 0.58 / height, caption, color=FAINT)
    bar = figure.colorbar(image, figure.add_axes((0.4, 0.33 / height, 0.28, 0.12 / height)), orientation="horizontal")
    bar.set_ticks([-1, 0, 1], labels=["\u2212scale: inhibits", "0", "+scale: excites"])
    return figure
