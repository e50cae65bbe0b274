"""The card's kernels read only what their layers declare, and set-up spoils no shared array."""

import pytest

from layertime.binding.memory import open_device
from layertime.options.records import DeviceOptions
from layertime.readers.prototxt.printer import to_prototxt
from layertime.verify.cases import FusedCase
from layertime.verify.check import CASES
from tests.binding.sharing import assert_sharing_changes_nothing
from tests.gpu.helpers import REAL_GPU
from tests.graph.fusable import BLOCK, INFERENCE
from tests.helpers import SMALL_CAFFENET, plan_of
from tests.simulator.plain_layers import plain_layers_in_numpy

OTHERS = [case for case in CASES if "onvolution" not in case.type]


@pytest.fixture(autouse=True)
def plain_layers(request):
    if REAL_GPU:
        yield
        return
    with plain_layers_in_numpy(request.getfixturevalue("card")):
        yield


@pytest.mark.parametrize("case", OTHERS, ids=lambda case: f"{case.type} {case.title}")
def test_tuned_kernels(gpu, case):
    text, fuse = to_prototxt(case.spec()), isinstance(case, FusedCase)
    step = plan_of(text, fuse=fuse).steps[-1]
    if open_device(DeviceOptions(gpu=gpu)).kernel(step, None).engine != "plain":
        assert_sharing_changes_nothing(text, DeviceOptions(gpu=gpu), 1e-4, fuse=fuse)


@pytest.mark.parametrize(("engine", "layout"), [("im2col", "nhwc"), ("cudnn", "nchw")])
def test_whole_nets(gpu, engine, layout):
    options = DeviceOptions(gpu=gpu, conv=engine, layout=layout)
    assert_sharing_changes_nothing(SMALL_CAFFENET, options, 1e-4)
    assert_sharing_changes_nothing(BLOCK, options, 1e-4, fuse=True)
    assert_sharing_changes_nothing(BLOCK, options, 1e-4, fuse=True, **INFERENCE)
