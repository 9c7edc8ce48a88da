"""The network in `fixtures/`. Its values repeat, so that the files compress to a few kilobytes."""

import lzma
import math
from pathlib import Path

import numpy as np

from cudatrainer.device.layouts import LayerLayout
from cudatrainer.nets.model import Model
from cudatrainer.nets.presets import CAISSA_15

FIXTURES = Path(__file__).with_name("fixtures")


def patterned_model():
    def pattern(size, period):
        return (np.arange(math.prod(size)) % period / np.float32(256)).astype(np.float32).reshape(size)

    model = Model.untrained(CAISSA_15.with_width(32), {})
    for number, layer in enumerate(model.architecture.topology.layers):
        stacks = pattern(layer.shape, 37) - 0.0625, -pattern(layer.shape, 11), pattern(layer.shape, 13)
        for arrays, stack in zip(model.floats, stacks, strict=True):
            arrays |= LayerLayout(model.architecture.topology, [layer], None).unstack_floats(stack)
        model.steps[layer.name] = 7 + number
    return model


def unpack_fixtures(folder):
    for packed in FIXTURES.glob("*.xz"):
        (folder / packed.stem).write_bytes(lzma.decompress(packed.read_bytes()))
    return folder
