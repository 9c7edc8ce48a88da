"""The types can describe the nets that other trainers make. Those that have no kernels are refused."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from cudatrainer.device.cpu import CpuDevice
from cudatrainer.errors import TrainerError
from cudatrainer.formats.pnn import file_size, write_net
from cudatrainer.nets.architecture import by_material
from cudatrainer.nets.inputs import PieceSquares
from cudatrainer.nets.layout import Field, Layout
from cudatrainer.nets.presets import CAISSA_15, CAISSA_17, PRESETS
from cudatrainer.network import Network, OptimizerSettings
from kernels.spec import Activation, Dense, Factorizer, Quantization, Table
from tests.formula_net import formula_net
from tests.support import caissa

INT16 = Quantization("int16", 255, 1.98)
FLOAT = Quantization("float32", 1, 1.98)
TEN_BUCKETS = (0, 1, 2, 3, 4, 4, 5, 5, *[6] * 4, *[7] * 4, *[8] * 8, *[9] * 8)
FT_FIELDS = Field("FT weights"), Field("FT biases")
ONE_LAYER = (Dense("L1", 1, Activation.NONE, Quantization("int16", 64, 1.98), Quantization("int16", 16320, 1.98)),)


def by_output(*layers):
    return tuple(Field(f"{layer} {part}", run=None) for layer in layers for part in ("weights", "biases"))


CAISSA_12 = replace(
    CAISSA_15,
    width=1024,
    activation=Activation.SCRELU,
    dense=(replace(ONE_LAYER[0], biases=Quantization("int32", 16384, 131072)),),
    layout=Layout(12, FT_FIELDS, by_output("L1")),
)
BULLET_SIMPLE = replace(
    CAISSA_12,
    pieces=PieceSquares("FT", (0,) * 64, INT16, INT16, factorizer=None),
    width=32,
    dense=ONE_LAYER,
    variant_table=by_material(lambda pieces, has_queen: 0),
    layout=Layout(None, FT_FIELDS + by_output("L1")),
)
BULLET_MULTILAYER = replace(
    caissa(32),
    pieces=PieceSquares("FT", TEN_BUCKETS, INT16, INT16, Factorizer(0.99)),
    dense=(
        Dense("L1", 16, Activation.SCRELU, Quantization("int8", 64, 1.98), FLOAT),
        Dense("L2", 32, Activation.SCRELU, FLOAT, FLOAT),
        Dense("L3", 1, Activation.NONE, FLOAT, FLOAT),
    ),
    layout=Layout(None, FT_FIELDS + by_output("L1", "L2", "L3")),
)
THREATS = replace(
    CAISSA_17,
    width=768,
    more_inputs=(SimpleNamespace(table=Table("T", 60144, 240, Quantization("int8", 255, 127 / 255))),),
    layout=replace(CAISSA_17.layout, shared=(*FT_FIELDS, Field("T weights"))),
)


@pytest.mark.parametrize(
    ("architecture", "size", "lack"),
    [
        (CAISSA_12, 50_367_040, "pairwise"),
        (BULLET_SIMPLE, 49_408, "factorizer"),
        (BULLET_MULTILAYER, 514_688, "CReLU after L2"),
        (THREATS, 84_150_848, "one table"),
    ],
    ids=["caissa-12", "bullet-simple", "bullet-multilayer", "threats"],
)
def test_other_nets_have_their_published_sizes_and_no_kernels_yet(architecture, size, lack):
    header = 64 if architecture.layout.version else 0
    assert header + sum(part.bytes for part in architecture.layout.parts(architecture.topology)) == size
    with CpuDevice(1) as device, pytest.raises(TrainerError, match=lack):
        Network(device, architecture, 1, OptimizerSettings())


def test_the_presets_have_their_published_sizes():
    assert [file_size(preset) for preset in PRESETS.values()] == [75_703_872, 75_907_136]
    assert len({*PRESETS.values(), CAISSA_15.with_width(1536)}) == 2  # they are values


def test_a_value_that_does_not_fit_the_file_is_named(tmp_path):
    net = formula_net(32)
    net["L2 weights"][3, 0, 0] = 128
    with pytest.raises(TrainerError, match=r"L2 weights.*int8"):
        write_net(tmp_path / "net.pnn", net)
    assert not list(tmp_path.iterdir())
