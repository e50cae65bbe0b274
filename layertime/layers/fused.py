"""Several layers run as one step, as `-fuse` asks. `graph/fusion.py` finds them.

A fused layer means no more than its members in turn, and its plain version runs them so. What the
tuned kernels save is the trips to memory between one member and the next.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

from layertime.layers.activation import Activation, PReLU
from layertime.layers.arithmetic import Eltwise, Scale
from layertime.layers.base import Array, Arrays, Layer, Shape, Tensors, count_values, nth
from layertime.layers.batch_norm import Normalizing
from layertime.layers.convolution import Convolution
from layertime.layers.work import Gemm, Wanted, Work

Member = TypeVar("Member", bound=Layer)


class Fused(Layer):
    """Each member's first bottom is the top of the member before it.

    The bottoms and the parameters are those of the members, in their order.
    """

    keeps_layout = True

    def __init__(self, members: Sequence[Layer]) -> None:
        first, *others = self.members = list(members)
        self.spec, self.config = first.spec, first.config
        self.bottoms = [*first.bottoms, *(shape for one in others for shape in one.bottoms[1:])]
        self.params = [param for member in members for param in member.params]
        self.tops = members[-1].tops
        self.on_images = any(member.on_images for member in members)
        self.functions = tuple(name for member in members for name in member.functions)
        self.saved_elements = count_values(member.tops[0] for member in members)
        self.norm = self.member(Normalizing)
        self.scale = self.member(Scale)
        self.sum = self.member(Eltwise)
        self.activation: Activation | PReLU | None = self.member(Activation) or self.member(PReLU)
        self.reads_tops = self.activation is not None and self.activation.reads_tops
        self.setup()

    def member(self, kind: type[Member]) -> Member | None:
        return next((member for member in self.members if isinstance(member, kind)), None)

    def share_of(self, member: Layer | None, per_param: Sequence[Any]) -> Sequence[Any]:
        """A member's part of a list that has one item for each parameter."""
        if member is None:
            return []
        start = sum(len(one.params) for one in self.members[: self.members.index(member)])
        return per_param[start : start + len(member.params)]

    def with_bottoms(self, bottoms: Sequence[Shape]) -> Fused:
        members = [self.members[0].with_bottoms(bottoms[: len(self.members[0].bottoms)])]
        for member in self.members[1:]:
            members.append(member.with_bottoms(members[-1].tops * len(member.bottoms)))
        return type(self)(members)

    def forward(self, t: Tensors) -> Arrays:
        values, unread = list[Array](), list(t.bottoms)
        t.saved["members"] = []
        for member in self.members:
            while len(values) < len(member.bottoms):
                values.append(unread.pop(0))
            params = self.share_of(member, t.params)
            unwanted = [None] * len(values), [None] * len(params)
            own = Tensors(t.xp, t.uniform, values, params, [], [], *unwanted)
            [top] = member.forward(own)
            values = [top.reshape(member.tops[0]).astype(t.x.dtype, copy=False)]
            t.saved["members"].append((own, values[0]))
        return values

    def backward(self, t: Tensors) -> Arrays:
        gradients, dparams = [t.dy], list[Array]()
        for member, (own, top) in zip(self.members[::-1], t.saved["members"][::-1], strict=True):
            dbottoms = [t.xp.empty_like(bottom) for bottom in own.bottoms]
            wanted = dbottoms, self.share_of(member, t.param_diffs)
            arrays = own.bottoms, own.params, [top], gradients[:1], *wanted
            found = [*member.backward(Tensors(t.xp, t.uniform, *arrays, saved=own.saved))]
            found += [None] * (len(member.bottoms) + len(member.params) - len(found))
            gradients = found[: len(member.bottoms)]
            dparams = found[len(member.bottoms) :][: len(member.params)] + dparams
        return [*gradients, *dparams]

    def wanted_of(self, member: Layer, wanted: Wanted) -> Wanted:
        """A later member passes its gradient down only if an earlier one has a use for it."""
        params = tuple(self.share_of(member, wanted.params))
        if member is self.members[0]:
            return Wanted(wanted.bottoms, params)
        before = self.wanted_of(self.members[self.members.index(member) - 1], wanted)
        return Wanted((before.data or any(before.params),), params)

    def forward_work(self) -> Work:
        """The members' FLOPs, but only the values that enter and leave the whole."""
        flops = sum(member.forward_work().flops for member in self.members)
        values = self.values_read() + count_values(self.tops)
        return Work(flops, values, tuple(self.forward_gemms()))

    def backward_flops(self, wanted: Wanted) -> int:
        each = [(member, self.wanted_of(member, wanted)) for member in self.members]
        return sum(one.backward_work(its).flops for one, its in each if its.data or any(its.params))

    def temporary_elements(self) -> int:
        return max(member.temporary_elements() for member in self.members) + self.saved_elements


class FusedNormalization(Fused):
    """Two or three of: a batch normalisation, a Scale for each channel, and an activation."""

    in_place = reads_bottoms = True

    def scales_and_shifts(self, arrays: Arrays) -> tuple[Array, Array, Array, Array]:
        """The normalisation's own two, then the Scale's, of the parameters or their gradients."""
        own = None, None
        if self.norm is not None:
            own = self.norm.scale_and_shift(self.share_of(self.norm, arrays))
        of_scale = self.share_of(self.scale, arrays)
        return *own, nth(of_scale, 0), nth(of_scale, 1)


class FusedSum(Fused):
    """A sum of blobs and its activation."""

    def setup(self) -> list[Shape]:
        assert self.activation is not None
        self.reads_bottoms = self.activation.reads_bottoms
        return self.tops


class FusedConvolution(Fused):
    """For inference: a convolution, then any of a normalisation, a Scale, a sum and an activation.

    With stored statistics, the normalisation and the Scale only multiply each channel and add to
    it. So they fold into the weights and the bias, and `folded` is the convolution that results.
    """

    linear = True

    def setup(self) -> list[Shape]:
        convolution = self.members[0]
        assert isinstance(convolution, Convolution)
        self.convolution = self.folded = convolution
        self.conv, self.columns = convolution.conv, convolution.columns
        self.folds = self.norm is not None or self.scale is not None
        if self.folds:
            spec = convolution.spec.with_settings(convolution.block, {"bias_term": [True]})
            self.folded = type(convolution)(spec, convolution.bottoms)
        return self.tops

    def fold(self, xp: Any, params: Arrays) -> tuple[Array, Array]:
        """The weights and the bias of `folded`."""
        w, *biases = self.share_of(self.convolution, params)
        factor = xp.ones(len(w), w.dtype)
        bias = biases[0] if biases else xp.zeros(len(w), w.dtype)
        for gain, offset in self._gains_and_offsets(xp, params, w.dtype):
            factor, bias = factor * gain, bias * gain + offset
        return w * factor[:, None, None, None], bias

    def _gains_and_offsets(self, xp: Any, params: Arrays, dtype: Any) -> list[tuple[Array, Array]]:
        found = []
        if self.norm is not None:
            own = self.share_of(self.norm, params)
            mean, variance = self.norm.stored_statistics(xp, own, dtype)
            inverse_std = 1 / xp.sqrt(variance + self.norm.eps)
            found.append((inverse_std, -mean * inverse_std))
            if self.norm.affine is not None:
                scale, shift = self.norm.scale_and_shift(own)
                found.append((scale.ravel(), shift.ravel()))
        if self.scale is not None:
            scale, *shifts = self.share_of(self.scale, params)
            found.append((scale, shifts[0] if shifts else 0))
        return found

    def geometry(self) -> str:
        return self.convolution.geometry()

    def forward_gemms(self) -> list[Gemm]:
        return self.convolution.forward_gemms()

    def weight_uses(self) -> list[int]:
        return self.convolution.weight_uses()

    def values_read(self) -> int:
        others = [
            *self.bottoms[1:],
            *(p.shape for p in self.share_of(self.activation, self.params)),
        ]
        return self.folded.values_read() + count_values(others)
