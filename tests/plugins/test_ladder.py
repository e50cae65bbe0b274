"""Every example engine against the plain version."""

import importlib.util
import os
import re

import pytest

from layertime.options.engines import ENGINES
from layertime.options.records import DeviceOptions
from layertime.plugins.loading import load_files
from layertime.verify.layer import layer_agreement
from tests.helpers import FORCE, ROOT, conv, inputs, plan_of

RUNGS = sorted((ROOT / "examples" / "engines").glob("*.py"))


@pytest.fixture(params=RUNGS, ids=lambda path: path.stem)
def rung(request):
    lacks_torch = "torch" in request.param.name and not importlib.util.find_spec("torch")
    if lacks_torch and not os.environ.get("LAYERTIME_TEST_ALL"):
        pytest.skip("needs the pytorch extra")
    load_files([str(request.param)])
    return list(ENGINES)[-1]


def agreement(text, engine, precision):
    plan = plan_of(text)
    return layer_agreement(plan, plan.steps[-1], DeviceOptions(conv=engine, precision=precision))


@pytest.mark.parametrize("precision", ["fp32", "fp64"])
@pytest.mark.parametrize("geometry", ["pad: 1", "pad_h: 0 pad_w: 2 group: 2 bias_term: false"])
def test_on_3x3_kernels(rung, geometry, precision):
    text = (
        FORCE + inputs(x=(3, 4, 7, 6)) + conv("x", "y", f"num_output: 6 kernel_size: 3 {geometry}")
    )
    found = agreement(text, rung, precision)
    assert found.engine == rung and found.error < (1e-5 if precision == "fp32" else 1e-12)


@pytest.mark.parametrize(
    "geometry",
    [
        "kernel_h: 5 kernel_w: 2 stride_h: 2 stride_w: 3 pad_h: 2 pad_w: 1 group: 2",
        "kernel_size: 3 dilation: [2, 3] stride: 2 pad: 1",
        "kernel_size: 1",
        "kernel_size: 3 group: 4",
    ],
)
def test_on_other_geometries(rung, geometry):
    text = FORCE + inputs(x=(2, 4, 9, 11)) + conv("x", "y", f"num_output: 4 {geometry}")
    found = agreement(text, rung, "fp64")
    leaves_it = {"simple_winograd": "size: 3 group" not in geometry, "fft": "dilation" in geometry}
    assert (found.engine != rung) == leaves_it.get(rung, False) and found.error < 1e-12


def test_the_manual_lists_every_rung():
    listed = re.findall(r"^\| \[`(\w+\.py)`", (ROOT / "docs/plugins.md").read_text("utf-8"), re.M)
    assert listed == [path.name for path in RUNGS]


def test_the_manuals_example_and_commands_run(cli, write):
    manual = (ROOT / "docs/plugins.md").read_text("utf-8")
    write("".join(re.findall(r"```python\n(.*?)```", manual, re.S)), "mine.py")
    compare, explain, _ = re.findall(r"^layertime (.*)", manual, re.M)
    for line in (compare, explain):
        runs = cli(f"{line} -batch 2 -iterations 2 -format json").json["runs"]
        [layer] = [layer for layer in runs[-1]["layers"] if layer["name"] == "conv2"]
        assert layer["engine"] == "mine" and "einsum" in layer["forward"]["stages_ms"]
