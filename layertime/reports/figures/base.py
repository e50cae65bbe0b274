"""What all figures share: `Plot`, the style, and the fitting of labels and legends."""

from __future__ import annotations

import io
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from layertime.reports.document import kept_apart, printable, shortened
from layertime.support.units import ceil_div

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
# Okabe and Ito's colours, which colour-blind readers can tell apart. Hatching and marker shapes
# repeat what the colours say, for print. A hatch of dots would add over 200 kB to an SVG.
BLUE, SKY, ORANGE, RED, GREEN = "#0072B2", "#56B4E9", "#E69F00", "#D55E00", "#009E73"
PINK, YELLOW, GREY, INK = "#CC79A7", "#F0E442", "#999999", "#222222"
COLOURS = (BLUE, ORANGE, GREEN, PINK, RED, SKY, INK, GREY)
MARKERS = "os^Dv<>P"
# Sizes are in inches, and those of text in points. report.css shows each width only where
# SMALL_TEXT comes to 10 px or more.
WIDTH, NARROW_WIDTH = 10.0, 4.2
SMALL_TEXT = 9.5
TITLE_HEIGHT = 0.4
LEGEND_ROW_HEIGHT = 0.23
NAME_WIDTH, NARROW_NAME_WIDTH = 3.0, 1.65
LARGE_TITLE = 85  # characters that fit across a figure
LONGEST_KEY = 48  # characters of a name in a legend
MOST_ROWS = 24


@dataclass(frozen=True)
class Plot:
    name: str  # for -plot FILE:NAME and `plot(name)`; see figure_names.py
    title: str
    caption: str
    draw: Callable[[Figure], None]  # asks `is_narrow`, and may change the figure's height
    height: float = 4.2
    interactive: Callable[[], str] | None = None  # HTML that a page shows instead of the drawing

    def html(self, salt: str) -> str:
        """A wide and a narrow drawing. No other figure on the page may have the same `salt`."""
        if self.interactive:
            return self.interactive()
        drawings = []
        for layout, width in (("wide", WIDTH), ("narrow", NARROW_WIDTH)):
            svg = self._drawn(width, f"{salt} {layout}").as_bytes("svg").decode()
            drawings.append(f'<div class="{layout}">{_embedded(svg)}</div>')
        return "\n".join(drawings)

    def figure(self, subject: str) -> StyledFigure:
        figure = self._drawn(WIDTH, subject, f"{subject}: {self.title}")
        # Ticks are made on first use, and take the settings of that moment.
        with styled(figure.style):
            for axes in figure.axes:
                axes.xaxis.get_major_ticks()
                axes.yaxis.get_major_ticks()
        return figure

    def file(self, kind: str, subject: str) -> bytes:
        return self.figure(subject).as_bytes(kind)

    def _drawn(self, width: float, salt: str, title: str = "") -> StyledFigure:
        style = (STYLE if width == WIDTH else NARROW_STYLE) | {"svg.hashsalt": printable(salt)}
        height = self.height + TITLE_HEIGHT if title else self.height
        with styled(style):
            figure = StyledFigure(figsize=(width, height), layout="constrained")
            figure.style = style
            if title := label(title, 100):  # first, because `draw` may fix the layout
                figure.suptitle(title, size="large" if len(title) <= LARGE_TITLE else "medium")
            self.draw(figure)
        return figure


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
        # The name lets a later command replace the file: see `saved/overwriting.py`.
        in_svg = {"Creator": "layertime", "Date": None, "Format": None, "Type": None}
        metadata = in_svg if kind == "svg" else {"Software": "layertime"}
        self.savefig(out, format=kind, dpi=dpi, metadata=metadata)
        return out.getvalue()

    def _repr_png_(self) -> bytes:
        """A notebook shows a plain Figure as an image only once pyplot has drawn something."""
        return self.as_bytes("png", NOTEBOOK_DPI)


@contextmanager
def styled(style: Any) -> Iterator[None]:
    with matplotlib.rc_context(style), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        yield


def _embedded(svg: str) -> str:
    """Without the XML header, the ids that every drawing has, and a rule for the whole page.

    The list of fonts, which is longer than any text, is given once.
    """
    svg = svg[svg.index("<svg") :]
    svg = re.sub(r'<g id="[\w.]+_\d+"', "<g", svg)
    svg = re.sub(r"<(style|metadata).*?</\1>", "", svg, flags=re.DOTALL)
    svg = re.sub(r"\n +", "\n", svg)
    inherited = "stroke-linejoin: round"
    if fonts := re.search(r'<text style="[^"]*?(; font-family: [^;"]*)', svg):
        svg = re.sub(rf'(<text style="[^"]*?){re.escape(fonts[1])}(?=[;"])', r"\1", svg)
        inherited += fonts[1]
    return svg.replace("<svg", f'<svg style="{inherited}"', 1)


def filled_template(name: str, filters: Mapping[str, Callable[..., Any]], **values: Any) -> str:
    """One of those in `formats/`, with every value escaped."""
    from jinja2 import Environment, PackageLoader  # a still figure needs only matplotlib

    loader = PackageLoader("layertime.reports", "formats")
    environment = Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters.update(filters)
    return environment.get_template(name).render(values)


def is_narrow(figure: Figure) -> bool:
    return figure.get_figwidth() < 6


def label(name: str, width: int = 32) -> str:
    return shortened(printable(name), width)


def text_width(text: str) -> float:
    """In inches, in the font of the figure being drawn."""
    return max(_line_width(line, FontProperties()) for line in text.split("\n"))


@lru_cache(maxsize=1024)
def _line_width(line: str, font: FontProperties) -> float:
    points, _, _ = text_to_path.get_text_width_height_descent(line, font, ismath=False)
    return float(points) / 72


def fitted(name: str, inches: float, characters: int = 32) -> str:
    """A label of at most this width."""
    while characters > 5 and text_width(label(name, characters)) > inches:
        characters -= 1
    return label(name, characters)


def rows_height(count: int, each: float = 0.27) -> float:
    return 1.5 + each * count


def name_rows(axes: Any, names: Sequence[str], places: Sequence[float] = ()) -> None:
    width = NARROW_NAME_WIDTH if is_narrow(axes.get_figure()) else NAME_WIDTH
    if is_narrow(axes.get_figure()) and axes.get_xscale() == "linear":
        axes.locator_params(axis="x", nbins=4, steps=[1, 2, 5, 10])
    axes.set_yticks(
        places or range(len(names)), kept_apart(names, lambda name, _: fitted(name, width))
    )
    axes.set_ylim(len(names) - 0.4, -0.6)
    axes.tick_params(axis="y", length=0)
    axes.grid(axis="x")


def write_after_bar(axes: Any, text: str, end: float, row: float) -> None:
    axes.annotate(
        text, (end, row), (3, 0), textcoords="offset points", va="center", size=SMALL_TEXT
    )


def plain_log_ticks(axis: Any, subs: Sequence[float] = (1,), most_decades: int = 20) -> None:
    """Matplotlib's own labels for powers of ten are math text, which is switched off."""
    axis.set_major_locator(LogLocator(subs=subs, numticks=most_decades))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
    axis.set_minor_formatter(NullFormatter())


def legend_below(figure: Figure, handles: Sequence[Any], names: Sequence[str]) -> None:
    """In as many columns as fit. The figure grows for each row after the first."""
    if not names:
        return
    settings = matplotlib.rcParams
    em = settings["font.size"] / 72
    key = em * (settings["legend.handlelength"] + settings["legend.handletextpad"])
    gap = em * settings["legend.columnspacing"]
    room = figure.get_figwidth() - 2 * em
    names = kept_apart(names, lambda name, _: fitted(name, room - key, LONGEST_KEY))
    column = key + max(map(text_width, names))
    rows = ceil_div(len(names), max(int((room + gap) / (column + gap)), 1))
    figure.legend(handles, names, loc="outside lower center", ncols=ceil_div(len(names), rows))
    figure.set_figheight(figure.get_figheight() + LEGEND_ROW_HEIGHT * (rows - 1))
