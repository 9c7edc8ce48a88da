"""What a file without a header may be, if its size is not that of any net of the architecture."""

import bisect
from dataclasses import replace

from cudatrainer.nets.architecture import Architecture
from kernels.limits import MAX_WIDTH, WIDTH_MULTIPLE

WIDTHS = range(4, 2 * MAX_WIDTH + 1, 4)
PADDED_TO = 64


def _packed_bytes(architecture: Architecture) -> int:
    *parts, last = architecture.layout.parts(architecture.topology)
    return sum(part.bytes for part in parts) + last.bytes - last.padding


def _width_with(size: int, architecture: Architecture) -> int | None:
    place = bisect.bisect_right(WIDTHS, size, key=lambda width: _packed_bytes(architecture.with_width(width)))
    unpadded = _packed_bytes(architecture.with_width(WIDTHS[place - 1]))
    return WIDTHS[place - 1] if size in (unpadded, unpadded + -unpadded % PADDED_TO) else None


def explain_size(architecture: Architecture, size: int) -> str | None:
    if width := _width_with(size, architecture):
        supported = f"a width must be a multiple of {WIDTH_MULTIPLE} up to {MAX_WIDTH}"
        return f"its size is that of {architecture.name} at width {width}, which is not supported: {supported}"
    if architecture.perspectives == 2 and (width := _width_with(size, replace(architecture, perspectives=1))):
        return f"its size is that of a net of one perspective at width {width}; give an --arch with `perspectives: 1`"
    return None
