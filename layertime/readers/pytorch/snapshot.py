"""Keeps a module's state, and lends the module in that state without leaving a trace on it.

A deep copy would not do: many modules cannot be copied, and a copy's hooks and lambdas would
still call the original's parts.
"""

from __future__ import annotations

import contextlib
import copy
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

Contents = list[tuple[Any, Any]]  # each dict, list or set, and a copy of what it held
Loan = contextlib.AbstractContextManager[torch.nn.Module]


class Snapshot:
    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module
        self._contents = _with_own_tensors(_contents([module]))

    def borrowed(self) -> Loan:
        """With new copies of its tensors: `train` may freeze weights, or merge them."""
        return self._holding(_with_own_tensors(self._contents))

    def lender(self, prepare: Callable[[torch.nn.Module], object]) -> Callable[[], Loan]:
        """For many loans of one copy, as `prepare` leaves it."""
        with self.borrowed() as module:
            prepare(module)
            return partial(self._holding, _contents([module]))

    @contextlib.contextmanager
    def _holding(self, contents: Contents) -> Iterator[torch.nn.Module]:
        module = self._module
        now = _contents([module, *(container for container, _ in self._contents)])
        try:
            _put(contents)
            gpus = {param.device.index for param in module.parameters() if param.is_cuda}
            with torch.random.fork_rng(devices=gpus):
                yield module
        finally:
            _put(now)


def _contents(roots: list[Any]) -> Contents:
    """Of the modules' attributes, and of the containers among those, however deep."""
    found, seen, waiting = [], set(), list(roots)
    while waiting:
        item = waiting.pop()
        item = vars(item) if isinstance(item, torch.nn.Module) else item
        if isinstance(item, dict | list | set | deque | tuple) and id(item) not in seen:
            seen.add(id(item))
            held = dict(item) if isinstance(item, dict) else list(item)
            waiting += held.values() if isinstance(held, dict) else held
            if not isinstance(item, tuple):
                found.append((item, held))
    return found


@torch.inference_mode(False)
def _with_own_tensors(contents: Contents) -> Contents:
    """A tensor that is held twice, as a tied weight is, has one copy."""
    copies: dict[int, torch.Tensor] = {}

    def own(item: Any) -> Any:
        if not isinstance(item, torch.Tensor):
            return item
        if id(item) not in copies:
            is_parameter = isinstance(item, torch.nn.Parameter)
            copies[id(item)] = copy.deepcopy(item) if is_parameter else item.detach().clone()
        return copies[id(item)]

    return [
        (
            container,
            {k: own(v) for k, v in held.items()} if isinstance(held, dict) else [*map(own, held)],
        )
        for container, held in contents
    ]


def _put(contents: Contents) -> None:
    for container, held in contents:
        if _identities(container) != _identities(held):  # which spares those that are read-only
            container.clear()
            (container.update if isinstance(container, dict | set) else container.extend)(held)


def _identities(container: Any) -> list[int]:
    values = container.values() if isinstance(container, dict) else ()
    return list(map(id, (*container, *values)))
