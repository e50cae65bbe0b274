"""Whether a layer did the same work in two runs, so that its times can be compared."""

from __future__ import annotations

import math

from layertime.layers.base import find_type
from layertime.results.migration import counted_alike
from layertime.results.result import UNKNOWN, LayerResult, Result


def batch_ratio(a: Result, b: Result) -> float:
    """How many of run `b`'s passes take as many images as one of `a`'s.

    Two runs on one input take the same, even if they count its images along different axes.
    """
    is_recounted = a.net.batch_axis != b.net.batch_axis and has_same_input(a, b)
    return 1 if is_recounted or not (a.net.batch and b.net.batch) else a.net.batch / b.net.batch


def has_same_input(a: Result, b: Result) -> bool:
    return a.layers[0].shape == b.layers[0].shape


def has_same_batch(a: Result, b: Result) -> bool:
    return batch_ratio(a, b) == 1 if a.net.batch and b.net.batch else has_same_input(a, b)


def has_same_images(a: Result, b: Result) -> bool:
    """By size, as far as both say. Four images of half the side are as much work as one."""
    old, new = a.layers[0], b.layers[0]
    if not (old.shape and new.shape and old.type == new.type):
        return True
    return math.isclose(math.prod(old.shape), math.prod(new.shape) * batch_ratio(a, b))


def scope_of(a: Result, b: Result, old: LayerResult | None, new: LayerResult) -> str:
    """What `old`, of run `a`, and `new` ran alike: "both" directions, "forward", or "none"."""

    def alike(x: int | None, y: int | None) -> bool:
        """Equal for each image, or equal outright: PriorBox, for one, ignores the batch."""
        if x is None or y is None:
            return True
        return x == y or math.isclose(x, y * batch_ratio(a, b), rel_tol=1e-3)

    if old is None:
        return "none"
    if old.shape and new.shape and not alike(math.prod(old.shape), math.prod(new.shape)):
        return "none"
    if old.forward.flops is None or new.forward.flops is None:  # from a log
        if _is_another_layer(old, new):
            return "none"
        return "both" if same_gradients(a, b) and _same_backward(old, new) else "forward"
    if old.type != new.type or other_window(old, new):
        return "none"
    if not counted_alike(old, new):  # no counts to go by
        if old.parameters != new.parameters:
            return "none"
        return "both" if same_gradients(a, b) else "forward"
    if not alike(old.forward.flops, new.forward.flops):
        return "none"
    if old.backward and new.backward:
        return "both" if alike(old.backward.flops, new.backward.flops) else "forward"
    return "forward" if old.backward or new.backward else "both"


def same_gradients(a: Result, b: Result) -> bool:
    return a.settings.gradients == b.settings.gradients != UNKNOWN


def other_window(old: LayerResult, new: LayerResult) -> bool:
    return bool(old.geometry and new.geometry) and old.geometry != new.geometry


def _is_another_layer(old: LayerResult, new: LayerResult) -> bool:
    """By whatever both state. A log may state nothing, and that is no difference."""
    if old.parameters and new.parameters and old.parameters != new.parameters:
        return True
    old_type, new_type = find_type(old.type), find_type(new.type)
    if old_type and new_type and old_type[1] is not new_type[1]:
        return True
    return other_window(old, new)


def _same_backward(old: LayerResult, new: LayerResult) -> bool:
    if {old.needs_backward, new.needs_backward} == {True, False}:
        return False
    if old.gradients is not None and new.gradients is not None:
        return old.gradients == new.gradients
    return _fits(old.needs_backward, new) and _fits(new.needs_backward, old)


def _fits(needs_backward: bool | None, other: LayerResult) -> bool:
    """Whether what a log says of a layer can hold for that layer of a measured result."""
    if needs_backward is None or other.forward.flops is None:
        return True
    if needs_backward:
        return other.backward is not None
    found = find_type(other.type)
    return other.backward is None or bool(found and found[1].ignores_propagate_down)


def learns_alike(old: LayerResult, new: LayerResult) -> bool:
    """False if one of them is known to be frozen and the other not."""
    if old.gradients is None or new.gradients is None or not (old.parameters and new.parameters):
        return {old.needs_backward, new.needs_backward} != {True, False}
    return ("parameters" in old.gradients) == ("parameters" in new.gradients)
