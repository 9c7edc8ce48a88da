"""An architecture's C header. `inference.h.in` has what all share, and the other `c_` files write the rest."""

import bisect
from collections.abc import Iterator
from pathlib import Path
from string import Template

import numpy as np

from cudatrainer.formats import c_inputs, c_loader
from cudatrainer.formats.c_layers import dense_layers, indented, l1_input, l1_product
from cudatrainer.nets.architecture import Architecture, EvalRule
from cudatrainer.nets.containers.sizes import unpadded_size
from cudatrainer.nets.evals import MAX_EVAL, is_certain
from cudatrainer.nets.layout import ZSTD


def _evaluation(architecture: Architecture) -> Iterator[str]:
    scale, one = architecture.eval_ratio
    if architecture.eval_rule is not EvalRule.CAISSA:
        yield f"return (int)(raw * {scale} / {one});"
        return
    for sign, beyond in ((1, ">="), (-1, "<=")):

        def is_decided(size: int, sign: int = sign) -> bool:
            return bool(is_certain(np.array([sign * size]), architecture)[0])

        least = bisect.bisect_left(range(2**31), True, key=is_decided)
        yield f"if (raw {beyond} {sign * least}) return {sign * MAX_EVAL};"
    yield f"return (int)((raw * {scale} + (raw < 0 ? -{one // 2} : {one // 2})) / {one});"


def _table(numbers: list[int], columns: int) -> Iterator[str]:
    for first in range(0, len(numbers), columns):
        yield " ".join(f"{number:2}," for number in numbers[first : first + columns])


def c_header(architecture: Architecture) -> str:
    topology, king_map, layout = architecture.topology, architecture.pieces.king_map, architecture.layout
    blocks = {
        "members": c_loader.members(topology),
        "loader": c_loader.loader(layout, topology),
        "accumulators": c_inputs.accumulators(topology),
        "layers": dense_layers(topology),
        "evaluation": _evaluation(architecture),
        "king_map": _table(list(king_map), len(king_map) // 8),
        "output_buckets": (
            f"{{{', '.join(map(str, row))}}}," for row in zip(*architecture.output_bucket_table, strict=True)
        ),
    }
    functions = {
        "loader_functions": c_loader.loader_functions(layout),
        "listings": c_inputs.listing_functions(topology),
    }
    return Template(Path(__file__).with_name("inference.h.in").read_text("utf-8")).substitute(
        {key: "\n".join(indented(lines)) for key, lines in blocks.items()},
        **{key: "".join(f"{text}\n\n" for text in texts) for key, texts in functions.items()},
        **c_inputs.psqt_parts(topology),
        network=architecture,
        unzipping="                 after `zstd -d`, which this file does not do" * (layout.compression == ZSTD),
        width=topology.width,
        neurons=topology.neurons,
        top=topology.whole_top,
        king_files=len(king_map) // 8,
        file_bytes=unpadded_size(architecture),
        l1_outputs=topology.dense[0].outputs,
        l1_input=l1_input(topology),
        l1_product=l1_product(topology),
    )
