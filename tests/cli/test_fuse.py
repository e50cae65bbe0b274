"""`-fuse`, wherever a user meets it."""

import csv
import io
import json
import re
from unittest import mock

import pytest
from hypothesis import given, settings

import layertime
from layertime.backends.cpu.convolution.base import CpuFusedConvolutionKernel
from layertime.backends.cpu.convolution.im2col_threaded import Im2col
from layertime.backends.cpu.kernels.channelwise import FusedNormalizationKernel
from layertime.backends.cpu.kernels.elementwise import ActivationKernel
from layertime.layers.fused import FusedConvolution
from layertime.measure.recording import to_result
from layertime.measure.sampler import Sampler
from layertime.measure.setup import set_up
from layertime.options.records import DeviceOptions
from layertime.reports.document import shortened
from layertime.reports.formats import trace
from layertime.results.comparison import Comparison
from layertime.verify.layer import layer_agreement
from layertime.verify.net import Findings
from tests.graph.fusable import BLOCK, MODES, fusable_nets
from tests.helpers import FORCE, assert_close, conv, inputs, layer, plan_of, result_of

QUICK = "-model block.prototxt -iterations 3"


@pytest.fixture(autouse=True)
def block(write):
    return write(BLOCK + layer("Dropout", "sum", "drop") + conv("drop", "c"), "block.prototxt")


def words(text):
    return " ".join(text.split())


@pytest.mark.parametrize(
    ("written", "is_on"),
    [("", False), ("-fuse", True), ("--fuse on", True), ("-fuse off", False), ("-fuse=0", False)],
)
def test_spellings(cli, written, is_on):
    for line in (f"{written} -model block.prototxt", f"-model block.prototxt {written}"):
        assert cli(f"inspect -format json {line}").json["fuse"] is is_on


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("time -fuse maybe", "-fuse maybe is neither on nor off"),
        ("compare -fuse off,", "-fuse off, is neither on nor off"),
        ("time -fuse off,on", "layertime compare -fuse off,on"),
    ],
)
def test_refusals(cli, line, message):
    done = cli(f"{line} {QUICK}")
    assert done.status == 2 and message in done.err


def test_every_format_says_so(cli):
    result = cli(f"time {QUICK} -inference -fuse -format json -output f.json -output -").json
    assert result["settings"]["fuse"] and result["layers"][0]["members"] == []
    assert result["layers"][2]["members"] == ["a", "bn", "scale", "relu"]
    for name in ("table", "markdown"):
        assert "on: 8 layers run as 2 steps" in cli(f"report f.json -format {name}").out
    assert ', 8 layers fused"' in cli("report f.json -format trace").out
    rows = csv.DictReader(io.StringIO(cli("report f.json -format csv").out))
    assert {row["fuse"] for row in rows} == {"True"}
    cli("report f.json -output f.log")
    from_log = layertime.load_result("f.log")
    assert from_log.settings.fuse and from_log.layers[2].members == ["a", "bn", "scale", "relu"]
    assert from_log.layers[2].type == "Convolution+BatchNorm+Scale+ReLU"


@pytest.mark.parametrize("command", ["time", "sweep -over batch=1,2", "compare -conv im2col,dft"])
def test_with_nothing_to_fuse_nothing_is_called_fused(cli, write, command):
    write(inputs(x=(2, 3, 6, 6)) + conv("x", "y"))
    shown = cli(f"{command} -model net.prototxt -iterations 1 -fuse -output r.json -output -").out
    assert "on, but no layers are fused" in shown and shown.count("fused") == 1
    assert "fused" not in cli("report r.json -format trace").out


def test_a_trace_marks_fusion_whatever_the_labels_say():
    plain, fused = result_of({"a": [1.0]}), result_of({"a+b+c": [1.0]}, fuse=True)
    fused.layers[0].members = ["a", "b", "c"]
    events = json.loads(trace.render(["old", "not fused"], [plain, fused], ["", ""]))["traceEvents"]
    names = [event["args"]["name"] for event in events if event["ph"] == "M"]
    assert names == ["old", "not fused, 3 layers fused"]


@pytest.mark.parametrize("mode", ["", "-inference"])
@pytest.mark.parametrize("order", ["off,on", "on,off"])
def test_rivals_get_the_same_data_and_weights(cli, mode, order):
    report = cli(f"compare {QUICK} {mode} -fuse {order} -conv im2col,dft -format json").json
    assert sorted(report["labels"][:2]) == ["im2col fused", "im2col unfused"]
    assert [run["settings"]["fuse"] for run in report["runs"]] == [
        "unfused" not in label for label in report["labels"]
    ]
    for pair in report["comparisons"]:
        assert pair["agrees"] and pair["other_work"] is None and pair["low"]
        fused = [row for row in pair["layers"] if "+" in row["name"]]
        assert len(fused) == 2 and all(row["difference"] < 1e-5 for row in fused)
        assert pair["largest_difference"] < 1e-5


def test_saved_files_and_sweeps(cli):
    for state in ("off", "on"):
        cli(f"time {QUICK} -fuse {state} -output {state}.json")
    shown = words(cli("compare off.json on.json").out)
    assert "fuse: off → on" in shown and "In the 2 fused rows together" in shown
    assert "different work" not in shown
    sweep = cli(f"sweep {QUICK} -fuse off,on -over batch=1,2 -format json").json
    assert [run["settings"]["fuse"] for run in sweep["runs"]] == [False, True] * 2


def test_a_fused_row_stands_against_the_sum_in_each_iteration():
    """The parts are noisy and their sum is not. The first `relu` is no part of the fused row."""
    parts = {"fc": [1, 1, 1, 1], "r": [7, 7, 7, 7], "bn": [1, 5, 2, 4], "relu": [5, 1, 4, 2]}
    apart = result_of(parts, backward=0)
    fused = result_of({"fc": parts["fc"], "relu": parts["r"], "bn+relu": [3] * 4}, backward=0)
    apart.layers[1].name, fused.settings.fuse = "relu", True
    whole = fused.layers[2]
    whole.members, whole.type, whole.forward.flops = ["bn", "relu"], "ReLU+ReLU", 2 * 10**7
    differences = [[0.0] * 3, [0.1, 0.2, 0.3, 0.4]]
    [pair] = Comparison(
        labels=["on", "off"], runs=[fused, apart], interleaved=True, output_differences=differences
    ).comparisons
    rows = [(row.name, row.baseline_ms, row.ms, row.difference) for row in pair.layers]
    assert rows == [("fc", 1, 1, 0.1), ("relu", 7, 7, 0.2), ("bn+relu", 3, 6, 0.4)]
    found = pair.layers[2].speedup
    assert (found.low, found.high) == pytest.approx((0.5, 0.5)) and not pair.nets_differ


@given(fusable_nets(), MODES)
@settings(max_examples=30)
def test_fusion_is_never_taken_for_other_work(text, mode):
    nets = [set_up(plan_of(text, fuse=fuse, **mode), DeviceOptions()) for fuse in (False, True)]
    runs = [to_result(net, Findings(), [Sampler(net).sample()]) for net in nets]
    [pair] = Comparison(labels=["off", "on"], runs=runs).comparisons
    assert [(row.name, row.scope) for row in pair.layers] == [
        (row.name, "both") for row in runs[1].layers
    ]


def spoil(monkeypatch, kind, method, harm):
    real = getattr(kind, method)

    def spoilt(self, *arguments):
        found = real(self, *arguments)
        harm(found if method == "fold" else arguments[0])
        return found

    monkeypatch.setattr(kind, method, spoilt)


def nudge(array):
    array[-1] += 0.01


FAULTS = {
    "filter": (FusedConvolution, "fold", lambda folded: nudge(folded[0]), "folded filter of a+"),
    "bias": (FusedConvolution, "fold", lambda folded: nudge(folded[1]), "folded bias of a+"),
    "epilogue": (CpuFusedConvolutionKernel, "forward", lambda t: nudge(t.y), "output of a+"),
    "products": (Im2col, "forward", lambda t: nudge(t.y), "output of a+"),
    "norm": (FusedNormalizationKernel, "backward", lambda t: nudge(t.dx), "gradient of bn+"),
    "sum": (ActivationKernel, "forward", lambda t: nudge(t.y), "of sum+relu2"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_fused_kernel_gets_no_verdict(cli, monkeypatch, fault):
    kind, method, harm, named = FAULTS[fault]
    spoil(monkeypatch, kind, method, harm)
    mode = "" if fault in ("norm", "sum") else "-inference"
    done = cli(f"compare {QUICK} {mode} -fuse -conv im2col,dft")
    assert done.status == 1 and named in done.err
    assert cli("check -fuse -conv im2col -precision fp32").status == 1


def test_a_device_that_needs_verifying_has_its_fused_kernels_tested(cli, monkeypatch):
    monkeypatch.setattr("layertime.backends.cpu.device.Cpu.needs_verifying", True)
    assert "is wrong" not in cli(f"time {QUICK} -fuse").err
    for fault, mode in (("sum", ""), ("bias", "-inference")):
        spoil(monkeypatch, *FAULTS[fault][:3])
        done = cli(f"time {QUICK} -fuse {mode}")
        assert done.status == 1 and re.search(r"is wrong in [^:]*relu2:", done.err)


def test_rounding_at_a_kink_is_no_fault(monkeypatch):
    """A shift far below the tolerance changes the sign of some of the ReLU's inputs."""
    text = inputs(x=(8, 4, 100, 100)) + layer("Scale", "x", "y") + layer("ReLU", "y", "z")
    plan, row = plan_of(FORCE + text, fuse=True), FusedNormalizationKernel.row
    monkeypatch.setattr(FusedNormalizationKernel, "row", lambda self, v: row(self, v + 1e-5))
    monkeypatch.setattr("layertime.verify.reference.TOLERANCES", {"fp32": 1e-3})
    assert layer_agreement(plan, plan.steps[-1], DeviceOptions()).passed


def test_check_takes_the_fused_cases_alone(cli):
    checks = cli("check -fuse -conv im2col -precision fp32 -format json").json["checks"]
    assert {check["type"].split("+")[0] for check in checks} >= {"Convolution", "BN", "Eltwise"}
    assert all("+" in check["type"] for check in checks)


def test_explain_finds_a_row_by_any_member(cli):
    shown = words(cli(f"explain {QUICK} -inference -fuse -layer bn2").out)
    assert shown.startswith("b+bn2+sum+relu2 (Convolution+BatchNorm+Eltwise+ReLU)")
    assert "bn2 is folded into" in shown and "epilogue stage applies sum and relu2" in shown
    assert "inflates the input 9.0×" in shown and "winograd" in shown
    line = f"explain {QUICK} -fuse -layer c -conv dft"
    assert ["transformed once" in cli(line, *m).out for m in (["-inference"], [])] == [True, False]
    assert "It runs bn, scale and relu as one step." in cli(f"explain {QUICK} -fuse -layer bn").out


@pytest.mark.parametrize(
    ("text", "width", "short"),
    [
        ("Convolution+BatchNorm+Scale+Eltwise+ReLU", 22, "Conv+BN+Scale+Sum+ReLU"),
        ("3 other Convolution+BatchNorm+Scale", 18, "3 other Con+BN+Sca"),
        ("conv1+conv1/bn+conv1/relu (×3)", 22, "conv1+conv1/bn+… (×3)"),
        ("a_very_long_name+bn", 9, "a_ve…me+…"),
    ],
)
def test_long_names(text, width, short):
    assert shortened(text, width) == short


def test_a_net_folds_only_what_may_have_been_written(make_net):
    fused, plain = (make_net(BLOCK, layertime.TEST, backward="none", fuse=f) for f in (True, False))

    def folds():
        real = FusedConvolution.fold
        with mock.patch.object(FusedConvolution, "fold", autospec=True, side_effect=real) as fold:
            assert_close(fused.forward()["sum"], plain.forward()["sum"])
        return fold.call_count

    assert fused.params["a"][0].shape and folds() == 0
    views = [net.params["scale"][1].data[1:] for net in (fused, plain)]
    assert folds() == 1
    views[0][...] = views[1][...] = 2  # through a view that was taken before the last forward
    del views
    assert [folds(), folds()] == [1, 0]


def test_a_net_says_what_became_of_a_blob(make_net):
    text = inputs(x=(2, 4, 6, 6)) + conv("x", "a") + layer("BatchNorm", "a", "a", name="bn")
    net = make_net(text + layer("ReLU", "a", "b"), fuse=True)
    assert list(net.blobs) == ["x", "b"]  # `a` has an array, but not with its last value
    with pytest.raises(KeyError, match=r"^Fusion .* a: .* bn\+b"):
        net.blobs["a"]
