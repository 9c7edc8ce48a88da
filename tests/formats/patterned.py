"""The network in `fixtures/`. Its values repeat, so that the files compress to a few kilobytes."""

import lzma
import math
from pathlib import Path

import numpy as np

from cudatrainer.model import LayerState
from kernels.common import Layers, Shape

FIXTURES = Path(__file__).with_name("fixtures")


def patterned_model():
    def pattern(size, period):
        return (np.arange(math.prod(size)) % period / np.float32(256)).astype(np.float32).reshape(size)

    layers = enumerate(Shape(32).layers)
    return Layers(*(LayerState(pattern(s, 37) - 0.0625, -pattern(s, 11), pattern(s, 13), 7 + n) for n, s in layers))


def unpack_fixtures(folder):
    for packed in FIXTURES.glob("*.xz"):
        (folder / packed.stem).write_bytes(lzma.decompress(packed.read_bytes()))
    return folder
