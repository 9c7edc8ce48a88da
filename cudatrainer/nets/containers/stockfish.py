"""Stockfish's `.nnue`. Its hashes tell the inputs, the width and the sizes of the dense layers."""

import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Self

from cudatrainer.errors import TrainerError
from cudatrainer.nets.architecture import Architecture
from cudatrainer.nets.containers.sizes import WIDTHS, size_of
from cudatrainer.nets.layout import LEB128_MAGIC, Container, Found, c_expectation
from cudatrainer.support.yaml_text import Section
from kernels.spec import Topology

STOCKFISH = "stockfish"
HEADER = struct.Struct("<III")  # version, hash, and the length of the description. FT's hash follows that
WORD = struct.Struct("<I")
INPUT_HASH, AFFINE_HASH, ACTIVATION_HASH = 0xEC42E90D, 0xCC03DAE4, 0x538D24C7
OWN_DESCRIPTION = b"Trained with cudatrainer"


def _word(value: object) -> int:
    try:
        return WORD.unpack(WORD.pack(int(str(value), 0)))[0]
    except (ValueError, struct.error):
        raise ValueError("32 bits, such as 0x7AF32F20") from None


def _stack_hash(topology: Topology) -> int:
    found = INPUT_HASH ^ 2 * topology.width
    for layer in topology.dense:
        found = (AFFINE_HASH + layer.outputs) ^ (found >> 1 | (found & 1) << 31)
        found = (found + (ACTIVATION_HASH if layer.outputs > 1 else 0)) % 2**32
    return found


@dataclass(frozen=True)
class Stockfish(Container):
    suffix, keys, tells_width = ".nnue", ("version", "featureHash"), True
    version: int
    feature_hash: int

    @classmethod
    def described(cls, header: object, file: Section) -> Self | None:
        return cls(*(file.value(key, _word) for key in cls.keys)) if header == STOCKFISH else None

    @property
    def title(self) -> str:
        return f"Stockfish net (.nnue), version {self.version:08X}"

    def begins(self, head: bytes) -> bool:
        return head.startswith(WORD.pack(self.version))

    def _hashes(self, topology: Topology) -> tuple[int, int, int]:
        """The version, the header's hash and FT's."""
        ft_hash = self.feature_hash ^ 2 * topology.width
        return self.version, ft_hash ^ _stack_hash(topology), ft_hash

    def identify(
        self, path: Path, file: BinaryIO, asked: Architecture | None, presets: Sequence[Architecture]
    ) -> Found:
        """15.1 and 16 have the same hashes at one width, and differ in whether the first tensor is compressed."""
        version, net_hash, length = HEADER.unpack(file.read(HEADER.size).ljust(HEADER.size, b"\xff"))
        if HEADER.size + length + WORD.size > size_of(file):
            raise TrainerError(f"{path}: the net is cut short: it ends within its header, at {size_of(file)} bytes")
        description, (ft_hash,) = file.read(length), WORD.unpack(file.read(WORD.size))
        is_compressed = LEB128_MAGIC.startswith(file.read(len(LEB128_MAGIC)))
        file.seek(HEADER.size + length + WORD.size)

        def fitting(known: Architecture) -> Architecture | None:
            own = known.layout.container
            if not isinstance(own, Stockfish) or (width := (ft_hash ^ own.feature_hash) // 2) not in WIDTHS:
                return None
            has_hashes = own._hashes(known.with_width(width).topology) == (version, net_hash, ft_hash)
            return (
                known.with_width(width)
                if has_hashes and known.layout.shared[0].is_compressed == is_compressed
                else None
            )

        # Some presets differ only in their widths, so one that has the file's comes first.
        for known in (*filter(None, [asked]), *sorted(presets, key=lambda each: fitting(each) != each)):
            if found := fitting(known):
                return Found(found, found.layout.container, description)
        names = ", ".join(each.name for each in presets if isinstance(each.layout.container, Stockfish))
        raise TrainerError(
            f"{path}: unknown hash {net_hash:08X} in version {version:08X}: at no width is it that of {names}. "
            "Another network needs its --arch"
        )

    def header(self, topology: Topology, description: bytes | None = None) -> bytes:
        version, net_hash, ft_hash = self._hashes(topology)
        text = OWN_DESCRIPTION if description is None else description
        return HEADER.pack(version, net_hash, len(text)) + text + WORD.pack(ft_hash)

    def bucket_header(self, topology: Topology) -> bytes:
        return WORD.pack(_stack_hash(topology))

    def c_header_reader(self, topology: Topology) -> Iterator[str]:
        header = self.header(topology)
        yield f"{c_expectation(header[: 2 * WORD.size])} /* the version and the hash */"
        yield "{ uint32_t description; NNUE_READ(description); NNUE_SKIP(description); }"
        yield c_expectation(header[-WORD.size :])
