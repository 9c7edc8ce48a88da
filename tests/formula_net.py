"""A full-size packed net that needs no file: each integer is a hash of its index. `golden/evals.tsv` scores it."""

import math

import numpy as np

from kernels.common import Layers

SHA256 = "36bf22f62847389329a4f43ceb807a7f737a77095e878d27668baa9f008b38ab"


def _tensor(shape, salt, reach):
    x = np.arange(math.prod(shape), dtype=np.uint32) + np.uint32(salt * 0x9E3779B9 % 2**32)
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        x ^= x >> shift
        x *= np.uint32(factor)
    return ((x % (2 * reach + 1)).view(np.int32) - reach).reshape(shape)


def _layer(variants, inputs, outputs, salt, weight_reach, bias_reach):
    weights = _tensor((variants, inputs, outputs), salt, weight_reach)
    return np.concatenate([weights, _tensor((variants, 1, outputs), salt + 1, bias_reach)], axis=1)


def formula_net(width=1536):
    return Layers(
        _layer(1, 24576, width, 1, 40, 100).astype(np.int16),
        _layer(8, width, 16, 3, 20, 4000),
        _layer(8, 16, 32, 5, 50, 4000),
        _layer(8, 32, 1, 7, 2000, 100000),
    )
