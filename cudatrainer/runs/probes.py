"""The positions on which a net is checked: whether its sums wrap, and whether it values material.

`probe-positions.dat` has 1,024 of the sample's records, spread evenly over the piece counts with and without queens.
"""

import functools
from pathlib import Path

import numpy as np

from cudatrainer.board.records import as_words
from cudatrainer.dataset.features import Examples, make_examples
from cudatrainer.device.cpu import CpuDevice
from cudatrainer.errors import OverflowingValue
from cudatrainer.nets.architecture import Architecture
from cudatrainer.nets.model import PackedNet
from cudatrainer.nets.sums import FOUR_PRODUCTS, first_overflow, reaches
from cudatrainer.support.log import log
from cudatrainer.training.scoring import Evaluator
from kernels.spec import BUCKET_ROWS

PROBES = 1024
PIECE_VALUES = np.array([1, 3, 3, 5, 9, 0, -1, -3, -3, -5, -9, 0])  # the own pieces, and then the opponent's
CLEAR_LEAD = 3  # pawns
# A well-trained net favours the side with a clear lead in over nine positions of ten, and noise in about half.
LEAST_AGREEMENT = 0.75
LEAST_CORRELATION, CLEAR_MARGIN = 0.4, 0.03


@functools.lru_cache(4)
def built_in_probes(architecture: Architecture) -> Examples:
    records = as_words(np.fromfile(Path(__file__).with_name("probe-positions.dat"), np.uint8))
    return make_examples(records, architecture)


def probes_among(examples: Examples, architecture: Architecture) -> Examples:
    """The first of a run's own positions. Built-in ones make up for any that it lacks."""
    own, spare = examples.part(slice(PROBES)), built_in_probes(architecture).part(slice(len(examples.targets), None))
    features = np.concatenate([own.features, spare.features])
    output_buckets = np.concatenate([own.output_buckets, spare.output_buckets])
    return Examples(features, output_buckets, np.concatenate([own.targets, spare.targets]))


def check_sums(net: PackedNet, path: Path, probes: Examples | None = None, has_warned: bool = False) -> bool:
    """Every net passes this before it is written to `path`. Returns whether a warning has been given, now or before."""
    probes = probes or built_in_probes(net.architecture)
    wrapping = first_overflow(reaches(net, probes.features, probes.output_buckets))
    if wrapping and wrapping.kind != FOUR_PRODUCTS:
        raise OverflowingValue(
            f"{path}: not written, since {wrapping.overflow} on {PROBES:,} positions, so the engine would misjudge "
            "some. The usual causes are too high a scale or --LR, and too low a --beta2"
        )
    if wrapping and not has_warned:
        log.warning(
            f"{path}: {wrapping.overflow} on {PROBES:,} positions, so builds that add those in 16 bits will misjudge "
            f"some. --tensorClips {wrapping.layer}.weights=1 would prevent that"
        )
    return has_warned or bool(wrapping)


def material_agreement(net: PackedNet) -> float:
    """The share of the positions with a clear lead in material in which the net favours the side that has it."""
    probes = built_in_probes(net.architecture)
    rows = probes.features[:, 0]
    leads = (PIECE_VALUES[rows % BUCKET_ROWS // 64] * (rows < net.architecture.topology.ft.rows)).sum(axis=1)
    with CpuDevice(threads=1) as device:
        raw = Evaluator(device, net).raw_outputs(probes)
    return float(np.mean((np.sign(raw) == np.sign(leads))[np.abs(leads) >= CLEAR_LEAD]))


def _correlation(net: PackedNet) -> float:
    """Of its outputs with the positions' expected scores."""
    probes = built_in_probes(net.architecture)
    with CpuDevice(threads=1) as device:
        raw = Evaluator(device, net).raw_outputs(probes)
    return float(np.corrcoef(raw, probes.targets)[0, 1]) if raw.std() else 0.0


def judges_better(net: PackedNet, rival: PackedNet) -> bool:
    """Clearly so. Material would not tell, since a net whose rows are read one place off still values it."""
    return _correlation(net) > max(_correlation(rival) + CLEAR_MARGIN, LEAST_CORRELATION)
