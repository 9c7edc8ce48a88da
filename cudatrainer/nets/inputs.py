"""The pieces as a network sees them, which are FT's features. `kernels/inputs/` has what it can see besides."""

from dataclasses import dataclass

from kernels.spec import BUCKET_ROWS, MAX_PIECES, Factorizer, Quantization, Table


@dataclass(frozen=True)
class PieceSquares:
    """A feature for each piece on each square, in the bucket of the own king's square.

    Each side sees the board from its own first rank. A king map of 32 entries covers the files a to d, and the board
    is mirrored when the king stands on the others. A map of 64 entries covers all files.
    """

    name: str
    king_map: tuple[int, ...]
    weights: Quantization
    biases: Quantization
    factorizer: Factorizer | None

    @property
    def is_mirrored(self) -> bool:
        return len(self.king_map) == 32

    @property
    def table(self) -> Table:
        files = 4 if self.is_mirrored else 8
        squares = [8 * rank + file for rank in range(8) for file in range(files)]
        bucket_of = dict(zip(squares, self.king_map, strict=True))
        buckets = range(max(self.king_map) + 1)
        king_squares = tuple(tuple(square for square in squares if bucket_of[square] == each) for each in buckets)
        rows = len(buckets) * BUCKET_ROWS
        tensors = self.weights, self.biases, self.factorizer
        return Table(self.name, rows, MAX_PIECES, *tensors, king_squares, self.is_mirrored)
