"""What a module is called with: its tensors become the net's inputs, and the rest stays fixed."""

from __future__ import annotations

import inspect
import math
from collections.abc import Iterator, Mapping, Sequence
from enum import Enum
from numbers import Number
from typing import Any

import torch
from torch.utils import _pytree as pytree

from layertime.layers.base import Shape
from layertime.support import arguments

_SETTINGS = (Number, str, Enum, type(None), torch.dtype, torch.device)
_PRECISIONS = {
    torch.float: "fp32",
    torch.half: "fp16",
    torch.bfloat16: "bf16",
    torch.double: "fp64",
}
_WANTED = "a tensor, or a tuple or a dict of tensors and plain values"


class Example:
    """A tuple is `forward`'s arguments. So is a dict that has their names; anything else is one."""

    def __init__(self, module: torch.nn.Module, given: object) -> None:
        given = dict(given) if isinstance(given, Mapping) else given
        call: tuple[tuple[Any, ...], dict[str, Any]] = (given,), {}
        if isinstance(given, tuple):
            call = tuple(given), {}
        elif isinstance(given, dict) and given.keys() <= _names_taken(module):
            call = (), given
        leaves, self._structure = pytree.tree_flatten_with_path(call)
        self._leaves = [leaf for _, leaf in leaves]
        # A tensor inside another object would pass for a constant, and its work be folded away.
        for leaf in self._leaves:
            if not isinstance(leaf, (torch.Tensor, *_SETTINGS)):
                raise arguments.wrong_type("the example", _WANTED, leaf)
        tensors = [(path, leaf) for path, leaf in leaves if isinstance(leaf, torch.Tensor)]
        if not tensors:
            raise arguments.wrong_type("the example", _WANTED, given)
        names = _input_names([path[-1] for path, _ in tensors])
        self._tensors = {name: tensor for name, (_, tensor) in zip(names, tensors, strict=True)}
        self.shapes = {name: tuple(tensor.shape) for name, tensor in self._tensors.items()}
        self.with_gradient = tuple(name for name in names if self._tensors[name].requires_grad)
        kinds = (_PRECISIONS.get(tensor.dtype) for tensor in self._tensors.values())
        self.precision = next(filter(None, kinds), None)

    def blanks(self, shapes: Mapping[str, Shape]) -> tuple[torch.Tensor, ...]:
        """A capture looks at no values."""
        return tuple(
            tensor.new_zeros(shapes[name], requires_grad=name in self.with_gradient)
            for name, tensor in self._tensors.items()
        )

    def values(self, shapes: Mapping[str, Shape]) -> list[torch.Tensor]:
        """Its own, repeated or cut short to fill other shapes: an index must stay valid."""

        def resized(tensor: torch.Tensor, shape: Shape) -> torch.Tensor:
            if tensor.shape == shape:
                return tensor
            places = torch.arange(math.prod(shape), device=tensor.device) % tensor.numel()
            return tensor.flatten()[places].reshape(shape)

        return [resized(tensor.detach(), shapes[name]) for name, tensor in self._tensors.items()]

    def arguments(self, tensors: Sequence[torch.Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        fresh = iter(tensors)
        leaves = [next(fresh) if isinstance(x, torch.Tensor) else x for x in self._leaves]
        positional, keywords = pytree.tree_unflatten(leaves, self._structure)
        return positional, keywords

    def call(self, module: torch.nn.Module, tensors: Sequence[torch.Tensor]) -> object:
        positional, keywords = self.arguments(tensors)
        return module(*positional, **keywords)


def tensors_in(value: object, seen: set[int]) -> Iterator[torch.Tensor]:
    if id(value) in seen or callable(value):
        return
    seen.add(id(value))
    if isinstance(value, torch.Tensor):
        yield value
        return
    parts = value if isinstance(value, Mapping | list | tuple) else getattr(value, "__dict__", ())
    for part in parts.values() if isinstance(parts, Mapping) else parts:
        yield from tensors_in(part, seen)


def _names_taken(module: torch.nn.Module) -> set[str]:
    parameters = inspect.signature(module.forward).parameters.values()
    return {p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}


def _input_names(steps: Sequence[object]) -> list[str]:
    """Their keys, if all have different ones, which no output has."""
    keys = [str(step.key) for step in steps if isinstance(step, pytree.MappingKey)]
    if len({key for key in keys if key and not key.startswith("output")}) == len(steps):
        return keys
    return ["input"] if len(steps) == 1 else [f"input{number}" for number in range(len(steps))]
