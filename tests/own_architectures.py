"""Architecture files as a user would write them, which between them choose what no preset does."""

import yaml

from cudatrainer.nets.definition import parse_definition
from cudatrainer.nets.presets import PRESETS, preset_text
from kernels.units import in_training


def edited(preset, **changes):
    return with_changes(preset_text(preset), **changes)


def with_changes(text, **changes):
    """A key such as L1__weights__scale leads into sections."""
    document = yaml.safe_load(text)
    for path, value in changes.items():
        *sections, key = path.split("__")
        section = document
        for name in sections:
            section = section[name]
        section[key] = value
    return yaml.safe_dump(document, default_flow_style=None, sort_keys=False)


OWN_TEXTS = {
    "flat-mirrored": edited(
        "bullet-simple",
        width=32,
        kingMap=[0] * 32,
        activation="CReLU",
        outputBuckets=4,
        splitByQueen=True,
        rounded=True,
        L1__weights__order="input-bucket-output",
        file__tensors=["L1 biases", "FT biases", "FT weights", "L1 weights"],
        file__alignment=1,
    ),
    "unmirrored-deep": edited(
        "caissa-15",
        width=32,
        kingMap=[0, 1, 2, 3] * 16,
        activation="SCReLU",
        outputBuckets=3,
        evalScale=300,
        FT={
            "weights": {"type": "int16", "scale": 362, "clip": 2},
            "biases": {"type": "int16", "scale": 362, "clip": 2},
        },
        L1__weights={"type": "int16", "scale": 128, "clip": 3},
        L1__biases__scale="128 * 362 * 362 / 1024",
        L2__activation="SCReLU",
        L2__biases__scale="64 * 362 * 362 / 1024",
        L3__weights={"type": "int16", "scale": 1000, "clip": 3},
        L3__biases__scale="1000 * 362 * 362 / 1024",
        file__header=99,
        file__alignment=16,
    ),
    "simple-with-threats": edited(
        "bullet-simple",
        width=32,
        TI={"weights": {"type": "int8", "scale": 255, "clip": 0.4, "init": 0.005}},
        file__tensors=["TI weights", "FT weights", "FT biases", "L1 weights", "L1 biases"],
    ),
}
OWN = {name: parse_definition(text, name) for name, text in OWN_TEXTS.items()}

# Every net that takes other kernels than format 15's, at a small width.
OTHERS = {
    name: preset.with_width(32) for name, preset in PRESETS.items() if not in_training(preset.topology).form.is_bytes
} | OWN


def _layer(outputs, reads, weights, biases):
    """Each tensor is given as its type and its scale."""
    tensors = {"weights": (*weights, f"127 / {weights[1]}" if weights[0] == "int8" else 2), "biases": (*biases, 2)}
    described = {name: dict(zip(("type", "scale", "clip"), each, strict=True)) for name, each in tensors.items()}
    return {"outputs": outputs} | ({"reads": reads} if reads else {}) | described


def _stack(**changes):
    return edited("bullet-multilayer", **{"width": 32, "rounded": True, "shift": 9} | changes)


FLOATS = "float32", 1
STACK_TEXTS = {
    # The dense layers of Stormphrax, in int32.
    "wide-dual": _stack(
        L1=_layer(32, None, ("int8", 128), ("int32", 2**12)),
        L2=_layer(64, ["dual L1"], ("int32", 64), ("int32", 2**18)),
        L3=_layer(1, ["CReLU L2 + dual L1"], ("int32", 64), ("int32", 2**24)),
    ),
    # Those of Stockfish 15.1 to 18.
    "square-and-skip": _stack(
        FT__weights__scale=127,
        FT__biases__scale=127,
        shift=7,
        L1=_layer(16, None, ("int8", 64), ("int32", 127 * 64)),
        L2=_layer(32, ["square L1 0-14", "CReLU L1 0-14"], ("int8", 64), ("int32", 127 * 64)),
        L3=_layer(1, ["CReLU L2"], ("int8", 9600 / 127), ("int32", 9600)),
        output=["L3", "L1 15"],
    ),
    # Those of Viridithas, with all else that an architecture can have.
    "gated": _stack(
        width=40,
        perspectives=1,
        outputBuckets=[(pieces > 12) + (pieces > 24) for pieces in range(33)],
        L1=_layer(15, None, ("int8", 64), FLOATS) | {"factorizer": {"clip": 1}},
        L2=_layer(30, ["hardSwish L1"], FLOATS, FLOATS) | {"factorizer": {"clip": 1}},
        L3=_layer(1, ["gate L2 + hardSwish L1"], FLOATS, FLOATS),
    ),
}
STACKS = {name: parse_definition(text, name) for name, text in STACK_TEXTS.items()}


def arch_flag(name, folder):
    """What a user would give to --arch."""
    if name in PRESETS:
        return name
    (path := folder / f"{name}.yaml").write_text((OWN_TEXTS | STACK_TEXTS)[name])
    return path
