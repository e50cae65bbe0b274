"""Keeps track of the parameters that a user of a `Net` may have written."""

from __future__ import annotations

import weakref

import numpy as np

from layertime.graph.plan import Slot
from layertime.layers.base import Array


class Loans:
    """A write cannot be seen. But it takes a view, and views come only from `lend`."""

    def __init__(self) -> None:
        self._recent: set[Slot] = set()
        self._open: weakref.WeakSet[_Loan] = weakref.WeakSet()
        self._untracked: set[Slot] = set()

    def lend(self, slot: Slot, array: Array) -> Array:
        self._recent.add(slot)
        if not isinstance(array, np.ndarray):  # nothing tells when CuPy's last view has gone
            self._untracked.add(slot)
            return array
        loan = _Loan(slot, array)
        self._open.add(loan)
        return np.asarray(loan)

    def take_suspects(self) -> set[Slot]:
        """Those of which a view has existed since the last call."""
        suspects = self._recent | self._untracked
        self._recent = {loan.slot for loan in self._open}
        return suspects


class _Loan:
    """NumPy keeps it alive for as long as any array that derives from it."""

    def __init__(self, slot: Slot, array: Array) -> None:
        self.slot, self._array = slot, array
        self.__array_interface__ = array.__array_interface__
