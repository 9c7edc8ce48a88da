"""matplotlib, which is optional, and the look that all pictures share."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cudatrainer.errors import TrainerError

try:
    import matplotlib
    from matplotlib.figure import Figure
except ImportError as error:
    raise TrainerError(f"pictures need matplotlib; install the extra cudatrainer[plot] ({error})") from None

INK, FAINT = "#222222", "#666666"
DPI = 110
STYLE: dict[Any, Any] = {
    "font.size": 9,
    "text.color": INK,
    "text.parse_math": False,  # a run may be named $x$
    "text.usetex": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "cudatrainer",  # the same input gives the same bytes
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.edgecolor": "#bbbbbb",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "grid.color": "#ececec",
    "xtick.color": FAINT,
    "ytick.color": FAINT,
    "xtick.labelsize": 8,
    "ytick.labelsize": 8,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "legend.frameon": False,
}


@contextmanager
def styled() -> Iterator[None]:
    """Figures must be both built and rendered within it."""
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield


def blank_figure(width: float, height: float) -> Figure:
    return Figure((width, height), facecolor="white")


def render(figure: Figure, extension: str) -> bytes:
    """As `.png` or `.svg`."""
    kind, content = extension.lower().removeprefix("."), io.BytesIO()
    metadata = dict.fromkeys(["Software"] if kind == "png" else ["Creator", "Date", "Format", "Type"])
    figure.savefig(content, format=kind, dpi=DPI, metadata=metadata)
    return content.getvalue()
