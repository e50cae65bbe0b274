"""Matplotlib's settings for our figures, and a figure that takes them wherever it goes."""

from __future__ import annotations

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib
from matplotlib.figure import Figure

STYLE: dict[str, Any] = {
    "font.size": 11.5,
    # A layer may be named $x^2$.
    "text.parse_math": False,
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
    "svg.fonttype": "none",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#dddddd",
    "legend.frameon": False,
    "hatch.linewidth": 0.6,
}
NARROW_STYLE = STYLE | {
    "font.size": 10,
    "axes.titlesize": "medium",
    "legend.handlelength": 1.4,
    "legend.handletextpad": 0.5,
    "legend.columnspacing": 1.0,
    "figure.constrained_layout.w_pad": 0.08,  # on a phone, the figure's edge is the screen's
}
FILE_DPI, NOTEBOOK_DPI = 160, 100


@contextmanager
def styled(style: Any) -> Iterator[None]:
    with matplotlib.rc_context(style), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        yield


class StyledFigure(Figure):
    """Matplotlib reads many settings only as it draws, which a user may ask for at any time."""

    style = STYLE

    def draw(self, renderer: Any) -> None:
        with styled(self.style):
            super().draw(renderer)

    def get_tightbbox(self, *args: Any, **options: Any) -> Any:
        with styled(self.style):
            return super().get_tightbbox(*args, **options)

    def savefig(self, *args: Any, **options: Any) -> None:
        with styled(self.style):
            super().savefig(*args, **options)

    def as_bytes(self, kind: str, dpi: int = FILE_DPI) -> bytes:
        out = io.BytesIO()
        nothing = dict.fromkeys(("Creator", "Date", "Format", "Type")) if kind == "svg" else None
        self.savefig(out, format=kind, dpi=dpi, metadata=nothing)
        return out.getvalue()

    def _repr_png_(self) -> bytes:
        """A notebook shows a plain Figure as an image only once pyplot has drawn something."""
        return self.as_bytes("png", NOTEBOOK_DPI)
