"""Agreement with the plain version in any layout, with NaN wherever a kernel must not look."""

from contextlib import contextmanager

import numpy as np
import pytest
from hypothesis import strategies as st

from layertime.binding.bound import BoundNet
from layertime.graph.layout import BY_AXES
from layertime.options.records import DeviceOptions
from layertime.verify.layer import layer_agreement
from tests.backends.cpu.agreeing import shrunk
from tests.helpers import plan_of

# Threads, and by how much to shrink every piece.
CUTS = st.tuples(st.sampled_from([2, 3, 7, 1]), st.sampled_from([4096, 512, 32768, 1]))
# For the first bottom and for the rest, whether channels come last where the planner allows it.
LAYOUTS = st.tuples(st.booleans(), st.booleans())


def spoil(arrays, unless=()):
    for array in arrays:
        if not any(np.may_share_memory(array, other) for other in unless):
            array[...] = np.nan if array.dtype.kind == "f" else 127


@contextmanager
def hostile_memory():
    """As when arrays are shared: only what a layer says that it needs is still there."""
    forward, backward = BoundNet.forward, BoundNet.backward

    def scratch(net):
        return [buffer.array for buffer in net.kernels[-1].buffers if not buffer.kept]

    def spoiled_forward(net):
        t = net.tensors[-1]
        spoil([*t.tops, *scratch(net)], unless=t.bottoms)
        forward(net)

    def spoiled_backward(net):
        t, layer = net.tensors[-1], net.kernels[-1].layer
        needed = [*t.top_diffs]
        needed += t.bottoms if layer.reads_bottoms else []
        needed += t.tops if layer.reads_tops else []
        blobs = [(array, array.copy()) for array in (*t.bottoms, *t.tops)]
        spoil([*t.bottoms, *t.tops, *t.gradients, *scratch(net)], unless=needed)
        backward(net)
        for array, values in blobs:
            array[...] = values

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(BoundNet, "forward", spoiled_forward)
        patch.setattr(BoundNet, "backward", spoiled_backward)
        yield


def lay_out(step, layouts):
    first, others = layouts
    step.is_view = False  # its kernel must do without that too
    if step.layer.on_images:
        return
    for edge in (*step.bottoms, *step.tops):
        follows = edge is step.bottoms[0] or step.layer.keeps_layout
        if (first if follows else others) and len(edge.shape) in BY_AXES:
            edge.layout = BY_AXES[len(edge.shape)]


def assert_agrees(text, cuts, layouts=(False, False), ran="tuned", engine=None, **options):
    """In fp64, so that no cancellation on a tiny random shape can pass for an error."""
    plan = plan_of(text, **options)
    lay_out(plan.steps[-1], layouts)
    device = DeviceOptions(conv=engine, threads=cuts[0], precision="fp64")
    with shrunk(cuts[1]), hostile_memory():
        found = layer_agreement(plan, plan.steps[-1], device)
    assert found.engine == ran
    assert found.error <= 1e-8
