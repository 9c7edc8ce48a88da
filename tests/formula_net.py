"""A full-size packed net that needs no file: each integer is a hash of its index. `golden/evals.tsv` scores it."""

import math

import numpy as np

from cudatrainer.nets.model import PackedNet
from cudatrainer.nets.presets import PRESETS

SHA256 = "36bf22f62847389329a4f43ceb807a7f737a77095e878d27668baa9f008b38ab"
FORMAT_12_SHA256 = "c7b1f019b7e892083bef368e5e58349fca1b1011860cb471916cf8807df02894"
REACHES = {"caissa-15": (40, 100, 20, 4000, 50, 4000, 2000, 100000), "caissa-12": (40, 100, 40, 4000)}


def hashed_tensor(shape, salt, reach):
    x = np.arange(math.prod(shape), dtype=np.uint32) + np.uint32(salt * 0x9E3779B9 % 2**32)
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        x ^= x >> shift
        x *= np.uint32(factor)
    return ((x % (2 * reach + 1)).view(np.int32) - reach).reshape(shape)


def hashed_net(architecture, reaches):
    """A tensor's integers lie within its reach of zero. In a float tensor they count in 1024ths."""
    net = PackedNet.zeros(architecture)
    for salt, (values, reach) in enumerate(zip(net.tensors.values(), reaches, strict=True), 1):
        values[:] = hashed_tensor(values.shape, salt, reach)
        if values.dtype == np.float32:
            values /= 1024
    return net


def formula_net(width=None, preset="caissa-15"):
    return hashed_net(PRESETS[preset].with_width(width), REACHES[preset])
