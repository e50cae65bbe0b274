"""The figures of a report, drawn with matplotlib."""

from __future__ import annotations

import io
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from layertime.reports.document import printable
from layertime.reports.shortening import shortened

# Okabe and Ito's colours, which colour-blind readers can tell apart. Hatching and marker shapes
# repeat what the colours say, for print.
BLUE, SKY, ORANGE, RED, GREEN = "#0072B2", "#56B4E9", "#E69F00", "#D55E00", "#009E73"
PINK, YELLOW, GREY, INK = "#CC79A7", "#F0E442", "#999999", "#222222"
COLOURS = (BLUE, ORANGE, GREEN, PINK, RED, SKY, INK, GREY)
MARKERS = "os^Dv<>P"
WIDTH = 10.0
TITLE_HEIGHT = 0.4
LARGE_TITLE = 85  # characters that fit across a figure
MOST_ROWS = 24
_STYLE: Any = {
    "font.size": 11.5,
    "text.parse_math": False,  # a layer may be named $x^2$
    "svg.fonttype": "none",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#dddddd",
    "legend.frameon": False,
    "hatch.linewidth": 0.6,
    "figure.constrained_layout.use": True,
}


@dataclass(frozen=True)
class Plot:
    name: str  # for -plot NAME=FILE and `plot(name)`
    title: str
    caption: str
    draw: Callable[[Figure], None]
    height: float = 4.2
    interactive: Callable[[], str] | None = None  # HTML that a page shows instead of the drawing

    def html(self, salt: str) -> str:
        """For embedding: no XML header, and ids that no other figure on the page has."""
        if self.interactive:
            return self.interactive()
        with _styled(salt):
            text = _saved(self._drawn(), "svg").decode()
        text = text[text.index("<svg") :]
        return re.sub(r'<g id="\w+(\.\w+)?_\d+">', "<g>", text)

    def figure(self, subject: str) -> Figure:
        with _styled(subject):
            return self._drawn(f"{subject}: {self.title}")

    def file(self, kind: str, subject: str) -> bytes:
        with _styled(subject):
            return _saved(self.figure(subject), kind)

    def _drawn(self, title: str = "") -> Figure:
        figure = Figure(figsize=(WIDTH, self.height + TITLE_HEIGHT if title else self.height))
        self.draw(figure)
        if title := label(title, 100):
            figure.suptitle(title, size="large" if len(title) <= LARGE_TITLE else "medium")
        return figure


def _saved(figure: Figure, kind: str) -> bytes:
    out = io.BytesIO()
    nothing = dict.fromkeys(("Creator", "Date", "Format", "Type")) if kind == "svg" else None
    figure.savefig(out, format=kind, dpi=160, metadata=nothing)
    return out.getvalue()


@contextmanager
def _styled(salt: str) -> Iterator[None]:
    with (
        matplotlib.rc_context(_STYLE | {"svg.hashsalt": printable(salt)}),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        yield


def label(name: str, width: int = 32) -> str:
    return shortened(printable(name), width)


def rows_height(count: int, each: float = 0.27) -> float:
    return 1.5 + each * count


def name_rows(axes: Any, names: Sequence[str]) -> None:
    axes.set_yticks(range(len(names)), [label(name) for name in names])
    axes.set_ylim(len(names) - 0.4, -0.6)
    axes.tick_params(axis="y", length=0)
    axes.grid(axis="x")


def plain_log_ticks(axis: Any, subs: Sequence[float] = (1,)) -> None:
    """Matplotlib's own labels for powers of ten are math text, which is switched off."""
    axis.set_major_locator(LogLocator(subs=subs, numticks=20))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
    axis.set_minor_formatter(NullFormatter())


def legend_below(figure: Figure, handles: Sequence[Any], names: Sequence[str]) -> None:
    columns = max(min(len(names), 90 // (max(map(len, names), default=0) + 5)), 1)
    figure.legend(handles, names, loc="outside lower center", ncols=columns)
