"""Seeded architecture files that draw on all that a file can say.

The tables and L1 decide which kernels are compiled, so several stacks share each such front.
"""

import random

import yaml

from cudatrainer.nets.definition import parse_definition

WORDS = "ReLU", "CReLU", "SCReLU", "square", "hardSwish", "dual", "gate", ""
ORDERS = "bucket-input-output", "bucket-output-input", "input-bucket-output"
BUCKETS = 1, 2, 3, [2 * (pieces > 20) + (pieces % 2) for pieces in range(33)]


def _front(number):
    """The first few go through the activations and the sizes of L1 in turn, so that no short search misses one."""
    draw, activation = random.Random(f"front {number}"), ("pairwise", "SCReLU", "CReLU", "SqrReLU")[number % 4]
    scale, table_type = draw.choice([255, 127, 256, 181]), draw.choice(["int16", "int16", "int32", "float32"])
    table = {"type": table_type, "scale": scale, "clip": 2}
    front = {
        "kingMap": draw.choice([None, [0] * 8 + [1] * 24]) or "none",
        "activation": activation,
        "rounded": number % 5 != 3,
        "FT": {"weights": table, "biases": table},
        "shift": draw.choice([0, 7]) if activation != "CReLU" else draw.choice([0, 1]),
        "ceiling": "255 / 256" if scale == 256 and activation != "SqrReLU" else 1,
    }
    if front["kingMap"] != "none" and draw.random() < 0.5:
        front["FT"]["factorizer"] = {"clip": 1}
    l1_outputs = (range(17, 33), range(2, 17), range(1, 2))[number % 3]
    return front, l1_outputs, ("int8", "int8", "float32", "int16", "int8", "int8", "float32")[number % 7]


def _term(draw, outputs, length=None, source=None):
    """With the number of values that it gives, which is `length` if that is asked for."""
    while True:
        layer, word = draw.randrange(len(outputs)) if source is None else source, draw.choice(WORDS)
        count = draw.randint(1, outputs[layer])
        if length:
            count = {"dual": length // 2, "gate": 2 * length}.get(word, length)
        values = {"dual": 2 * count, "gate": count // 2}.get(word, count)
        if 0 < count <= outputs[layer] and (word != "gate" or count % 2 == 0) and values == (length or values) <= 128:
            first = draw.randint(0, outputs[layer] - count)
            return f"{word} L{layer + 1} {first}-{first + count - 1}".strip(), values


def _entry(draw, outputs, source=None, length=None):
    text, length = _term(draw, outputs, length, source)
    return f"{text} {draw.choice('+-')} {_term(draw, outputs, length)[0]}" if draw.random() < 0.3 else text


def _later_tensors(draw):
    if draw.random() < 0.4:
        stored = draw.choice([{"type": "float32"}, {"type": "float32"}, {"type": "int16", "scale": 1000}])
        return stored | {"clip": 2}, {"type": "float32", "clip": 2}
    scale, one = draw.choice([64, 100, 128]), draw.choice([127, 128, 1000, 4096])
    weights = {"type": draw.choice(["int16", "int32", "float32"]), "scale": scale, "clip": 2}
    return weights, {"type": draw.choice(["int32", "float32"]), "scale": scale * one, "clip": 2}


def _add_psqt_and_inputs(net, front_number, seed):
    """Returns their tensors."""
    draw, scale = random.Random(f"inputs {front_number} {seed}"), net["FT"]["weights"]["scale"]
    listed = {"weights": {"type": "int8", "scale": scale, "clip": f"127 / {scale}"}}
    if front_number % 6 in (1, 3):
        net["PP"] = listed
    if front_number % 6 == 3:
        net["TI"] = {"victims": ["none", "KP", "QB", "none", "R", "NP"]} | listed
    if draw.random() < 0.5:
        net["psqt"] = {"type": "int32", "scale": draw.choice([9600, 4096, 8128]), "clip": 10}
    tables = [name for name in ("PP", "FT", "TI") if name in net]
    return [f"{name} weights" for name in tables if name != "FT"] + [f"{name} psqt" for name in tables if "psqt" in net]


def drawn_text(front_number, seed):
    (net, l1_outputs, l1_type), draw = _front(front_number), random.Random(f"stack {front_number} {seed}")
    net |= {"width": 8 * draw.randint(1, 9), "evalScale": 400, "outputBuckets": draw.choice(BUCKETS)}
    net |= {"perspectives": draw.choice([1, 2, 2])}
    weights = {"type": l1_type, "clip": 1.98} | ({} if l1_type == "float32" else {"scale": 64})
    biases = draw.choice([{"type": "float32"}, *({"type": "int32", "scale": each} for each in (8128, 4096, 16320))])
    outputs = [draw.choice(l1_outputs)]
    layers = {"L1": {"outputs": outputs[0], "weights": weights, "biases": biases | {"clip": 2}}}
    for number in range(2, draw.randint(1, 4) + 1):
        reads = [_entry(draw, outputs, source=number - 2), *(_entry(draw, outputs) for _ in range(draw.randrange(2)))]
        outputs.append(draw.choice([1, 3, 15, 32, draw.randint(1, 128)]))
        weights, biases = _later_tensors(draw)
        layers[f"L{number}"] = {"outputs": outputs[-1], "reads": reads, "weights": weights, "biases": biases}
        layers[f"L{number}"]["ceiling"] = draw.choice([1, 1, "127 / 128"])
    for layer in layers.values():
        layer["weights"]["order"] = draw.choice(ORDERS)
        if net["outputBuckets"] != 1 and draw.random() < 0.3:
            layer["factorizer"] = {"clip": 1}
    # The output's first term has no clamp, or too few positions might have a gradient.
    output = [
        f"L{len(outputs)} {draw.randrange(outputs[-1])}",
        *(_entry(draw, outputs, length=1) for _ in range(draw.randrange(3))),
    ]
    dense = [f"{name} {part}" for name in layers for part in ("weights", "biases")]
    shared, own = (dense, []) if draw.random() < 0.5 else ([], dense)
    tables = ["FT weights", "FT biases", *_add_psqt_and_inputs(net, front_number, seed)]
    file = {"tensors": [*tables, *shared]} | ({"perBucket": own} if own else {})
    return yaml.safe_dump(net | layers | {"output": output, "file": file}, default_flow_style=None, sort_keys=False)


def drawn(front_number, seed):
    return parse_definition(drawn_text(front_number, seed), f"front {front_number}, seed {seed}")
