"""Each engine's net at full width, with every integer a hash of its place. `golden/engines/` has the engines' evals."""

from dataclasses import replace

from cudatrainer.nets.model import PackedNet
from cudatrainer.nets.presets import architecture_spelled, spelling
from tests.formula_net import hashed_tensor
from tests.support import ROOT

FILES = {path.stem: path for path in sorted((ROOT / "data" / "architectures").glob("*.yaml"))}
SALTED = [f"{layer} {part}" for layer in ("FT", "L1", "L2", "L3") for part in ("weights", "biases")]
SALTED += ["TI weights", "PP weights"]
REACHES = {"FT weights": 40, "FT biases": 100, "TI weights": 20, "PP weights": 20}
REACHES |= {"L2 weights": 20, "L3 weights": 60, "L3 biases": 8000000}
FLOAT_REACHES = {"L2 weights": 400, "L3 weights": 2000}  # in 1024ths


def architecture_of(engine, width=None):
    return architecture_spelled(spelling(FILES[engine])).with_width(width)


def _reach(tensor):
    name, quantization = tensor.name, tensor.quantization
    if quantization.is_float:
        return FLOAT_REACHES.get(name, 512)
    return REACHES.get(name) or round(quantization.scale * (3 / 8 if name == "L1 weights" else 1 / 2))


def formula_net(engine, width=None):
    """Merged kings are hashed by their rows in the file."""
    architecture = architecture_of(engine, width)
    net = replace(PackedNet.zeros(architecture), description=b"formula")
    for part in architecture.layout.parts(architecture.topology):
        tensor, is_merged = part.tensor, part.field.row_order is not None
        values = hashed_tensor(part.shape if is_merged else tensor.shape, 1 + SALTED.index(tensor.name), _reach(tensor))
        if is_merged:
            part.put_into(net[tensor.name], values)
        else:
            net[tensor.name][:] = values / 1024 if tensor.quantization.is_float else values
    return net
