"""Indices in half precision."""

import pytest

from layertime.errors import InputError
from layertime.measure.setup import set_up
from layertime.options.records import DeviceOptions
from tests.helpers import plan_of
from tests.layers.direct_cases import net

NETS = {
    "ArgMax": lambda n: net("ArgMax", "axis: 1", (2, n)),
    "TopK": lambda n: net("TopK", "k: 1", (2, n), tops="y places"),
    "GatherND": lambda n: net("GatherND", "", (3, n), (4, 2)),
    "Embed": lambda n: net("Embed", f"input_dim: {n} num_output: 2", (3,)),
}


@pytest.mark.parametrize("kind", NETS)
def test_an_axis_is_refused_once_its_last_place_would_be_rounded(gpu, kind):
    half = DeviceOptions(gpu=gpu, precision="fp16")
    assert set_up(plan_of(NETS[kind](2048)), half).kernels[-1].engine == "plain"
    with pytest.raises(InputError, match=r"layer y: .*Use -precision fp32"):
        set_up(plan_of(NETS[kind](2050)), half)
