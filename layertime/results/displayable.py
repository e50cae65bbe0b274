"""What every kind of result can do: print, display in a notebook, and give rows and figures."""

from __future__ import annotations

import importlib
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def _display() -> ModuleType:
    """Reports are made of results, so it goes by name. An unpickled result finds it too."""
    return importlib.import_module("layertime.reports.kinds")


class Displayable:
    """A dataclass that inherits this needs `repr=False`."""

    # How its tables and rows are shown. These are not saved.
    top: int | None = None  # only so many of the costliest rows; 0 for all, even of a deep net
    depth: int | None = None  # one row for each module at this depth
    details: bool = False  # print also what the short report leaves out

    def records(self) -> list[dict[str, Any]]:
        """Flat rows with the CSV's columns, as for `pandas.DataFrame(result.records())`."""
        rows: list[dict[str, Any]] = _display().records(self)
        return rows

    def plot(self, name: str | None = None) -> Figure:
        """A matplotlib figure: the main one, or another by its name, such as "roofline"."""
        figure: Figure = _display().figure(self, name)
        return figure

    def __str__(self) -> str:
        return str(_display().table(self))

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {_display().title(self)}>"

    def _repr_pretty_(self, printer: Any, is_cycle: bool) -> None:
        """For IPython. Inside a list or a mapping, a line is enough."""
        printer.text(repr(self) if len(printer.stack) > 1 else str(self))

    def _repr_html_(self) -> str:
        return str(_display().html(self))
