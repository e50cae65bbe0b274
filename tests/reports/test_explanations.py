"""`explain` says only what a kernel declared and the times show."""

import json
import re
from dataclasses import replace

import pytest

from layertime.layers.base import Layer
from layertime.options.engines import engine_names
from layertime.reports.kinds import render
from layertime.results.comparison import Comparison
from layertime.results.explanation import Explanation, NetExplanation
from layertime.results.result import GemmShape, StageWork, Timing
from tests.fake_time import fix_ceilings
from tests.helpers import DATA, conv, dense, inputs, layer, plan_of, result_of
from tests.layers.cases import DIFFERENTIABLE, MAPS
from tests.reports.claims import check_claims
from tests.reports.explaining import CONVOLUTIONS, EVERY_TYPE, X, explain_last_layer, variants


@pytest.fixture
def quick(monkeypatch):
    """Ceilings so low that tiny layers come near them, and some get a limit and others none."""
    fix_ceilings(monkeypatch, (2e8, 1e8))
    monkeypatch.setattr("gc.collect", lambda: 0)


@pytest.mark.parametrize("case", EVERY_TYPE)
def test_claims_about_every_type(quick, cli, write, case):
    for text, mode in variants(EVERY_TYPE[case]):
        check_claims(*explain_last_layer(cli, write, text, f"-backward {mode}"))


def test_no_type_is_left_out():
    covered = {type(plan_of(text).steps[-1].layer) for text in EVERY_TYPE.values()}
    assert covered == set(Layer.registry.values())


@pytest.mark.parametrize("engine", [*engine_names("cpu", "fp32"), "auto"])
@pytest.mark.parametrize("case", CONVOLUTIONS)
def test_claims_under_every_engine(quick, cli, write, case, engine):
    for text, mode in variants(CONVOLUTIONS[case]):
        check_claims(*explain_last_layer(cli, write, text, f"-backward {mode} -conv {engine}"))


def prose(record):
    return " ".join(render(record, "table").split())


def staged(**stages):
    """A layer whose stages are (ms, FLOPs, bytes). The ceilings: 1e8 FLOPs and 1e7 bytes a ms."""
    run = result_of({"y": [1.0]}, backward=None)
    flops = sum(flops for _, flops, _ in stages.values())
    total = sum(ms for ms, _, _ in stages.values())
    run.totals.forward_samples_ms = [total]
    run.layers[0].forward = Timing(
        samples_ms=[total],
        flops=int(flops),
        executed_flops=int(flops),
        bytes=1000,
        stage_samples_ms={name: [ms] for name, (ms, _, _) in stages.items() if name != "all"},
        stage_work={n: StageWork(flops=int(f), bytes=int(b)) for n, (_, f, b) in stages.items()},
    )
    if "gemm" in stages:
        run.layers[0].forward.stage_work["gemm"].gemms = [
            GemmShape(purpose="forward", m=1, n=1, k=1, count=1)
        ]
    return Explanation(inputs=[[1]], outputs=[[1]], params=[], runs=[run])


@pytest.mark.parametrize(
    ("stages", "limit", "words"),
    [
        ({"all": (10, 8e8, 1e7)}, "compute", "GEMM ceiling accounts for 80%."),
        ({"all": (10, 1e8, 5e7)}, "memory", "memory ceiling accounts for 50%."),
        ({"all": (10, 1e8, 4e7)}, None, "memory ceiling accounts for 40%."),
        ({"all": (19, 0, 1.2e5)}, None, "accounts for under 1%."),
        ({"all": (1, 0, 1.5e7)}, "memory", "150% of the memory ceiling, as data in cache"),
        ({"all": (1, 0, 5e7)}, None, "For 100% of the time it moves data faster than the memory"),
        # The GEMM runs at its ceiling, but the copy takes most of the time.
        ({"im2col": (7, 0, 5e7), "gemm": (3, 3e8, 0)}, "memory", "in im2col, takes 70%"),
        ({"im2col": (7, 0, 2e7), "gemm": (3, 3e8, 0)}, None, "30% and traffic"),
        ({"im2col": (1, 0, 1e7), "gemm": (9, 7e8, 0)}, "compute", "70% and traffic"),
        ({"gemm": (8, 2e8, 0), "bias": (8, 0, 1e7)}, None, "GEMMs take 50% of the time, at 25% of"),
        ({"gemm": (4, 4e8, 0), "wait": (6, 0, 0)}, None, "stand idle for 60%"),
    ],
)
def test_a_limit_needs_about_half_of_the_time(stages, limit, words):
    facts = staged(**stages)
    assert json.loads(render(facts, "json"))["limit"] == limit
    assert words in prose(facts) and ("The limit is" in prose(facts)) == (limit is not None)


def test_unknown_arithmetic_is_never_called_the_limit():
    facts = staged(convolution=(10, 9e8, 1e6))
    facts.layer.forward.executed_flops, facts.layer.engine = None, "cudnn"
    assert facts.limit == "compute", "as when it chooses a direct algorithm"
    facts.layer.forward.stage_work["convolution"].may_execute_fewer = True
    assert facts.limit is None and "in that time would be 90% of the GEMM" in prose(facts)


@pytest.mark.parametrize(
    ("queuing_ms", "pass_ms", "words"),
    [
        (
            4,
            4,
            "is launch overhead: of its 4.00 ms, the card's wait for Python accounts for 75%",
        ),
        (4, 2, "of its 2.00 ms, the card's wait for Python accounts for 50%"),
        (4, 1, "No one limit explains the time: of its 1.00 ms, traffic"),  # hidden by a long queue
        (0.5, 4, "No one limit explains the time: of its 1.00 ms, traffic"),
    ],
)
def test_launch_overhead_is_only_what_the_card_really_waited(queuing_ms, pass_ms, words):
    facts = staged(all=(1, 0, 1e6))
    facts.layer.forward.launch_ms, facts.runs[0].totals.forward_samples_ms = queuing_ms, [pass_ms]
    assert words in prose(facts)
    assert (f"waiting for Python {pass_ms - 1:.2f}" in prose(facts)) == ("wait" in words)


@pytest.mark.parametrize(
    ("own", "other", "sentence"),
    [
        ([1.0], [2.0], "too few samples to tell"),
        ([1.0] * 3, [2.0] * 3, "No other engine is clearly faster than im2col here."),
        ([2.0] * 3, [0.5] * 3, "dft takes 25% of the time of im2col, and executes 40% of its"),
    ],
)
def test_an_engine_is_never_set_against_itself(own, other, sentence):
    runs = [result_of({"y": own}), result_of({"y": other})]
    runs[0].layers[0].engine, runs[1].layers[0].engine = "im2col", "dft"
    for timing in runs[1].layers[0].timings:
        timing.executed_flops = timing.flops * 2 // 5
    assert sentence in prose(Explanation(inputs=[], outputs=[], params=[], runs=runs))


@pytest.mark.parametrize(
    ("rival", "sentence"),
    [
        ((1, 3.5), "save 7.50 ms in all on a batch of 10, 100% of it in a (7.50 ms)."),
        (
            (1, 4.5),
            "save 4.50 ms in all on a batch of 10: more than that "
            "in a (7.50 ms), while the rest lose 3.00 ms.",
        ),
        (
            (7.5, 2.5),
            "lose 9.00 ms in all on a batch of 10: more than that "
            "in a (12.0 ms), while the rest save 3.00 ms.",
        ),
    ],
)
def test_a_part_of_a_difference_is_never_more_than_the_whole(rival, sentence):
    runs = [result_of({"a": [a] * 3, "b": [b] * 3}) for a, b in ((3.5, 3.5), rival)]
    assert sentence in prose(Comparison(labels=["old", "new"], runs=runs))


SHARED = 'param { name: "w" } param { name: "b" }'


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (X + conv("x", "y"), "uses each of its weights 81 times for an image."),
        (
            X
            + conv("x", "a")
            + conv("a", "b", "num_output: 4 kernel_size: 3")
            + conv("b", "y", "num_output: 4 kernel_size: 5"),
            "uses each of its weights 9 to 81 times for an image.",
        ),
        (
            inputs(x=(4, 9))
            + layer("Reshape", "x", "a", "reshape_param { shape { dim: [2, 18] } }")
            + dense("a", "y"),
            "uses each of its weights 2 times for the batch.",
        ),
        (
            inputs(x=(2, 3))
            + layer("Scale", "x", "s")
            + dense("s", "a", 3, SHARED)
            + dense("a", "y", 3, SHARED),
            "It also has 80% of the parameters.",
        ),
        (DIFFERENTIABLE["RNN"], "uses each of its weights 3 times for an image."),
        (X + layer("Scale", "x", "y"), "It also has 100% of the parameters."),
        (X + layer("Reverse", "x", "y"), "of the time goes to Reverse, for 0% of the FLOPs."),
        (X + layer("Flatten", "x", "y"), "only inputs and views of them"),
        (X, "nothing to explain"),
    ],
)
def test_what_is_said_of_a_whole_net(cli, write, text, words):
    assert words in " ".join(cli("explain -iterations 1 -model", write(text)).out.split())


def test_a_type_gets_a_limit_only_for_about_half_of_its_time():
    run = staged(all=(10, 9e8, 0)).runs[0]
    slow = replace(staged(all=(30, 1e8, 0)).layer, name="slow", engine="plain")
    run.layers.append(slow)
    text = render(NetExplanation(runs=[run]), "table")
    assert re.search(r"^ReLU .* 25% +none shown$", text, re.M)
    assert re.search(r"^y .* 90% +compute$", text, re.M)
    assert "the largest accounts for 25%." in " ".join(text.split())
    assert "Plain versions, which are not tuned, take 75% of the time" in text


def test_a_layer_that_does_nothing_has_no_share_of_the_roofline(cli, write):
    text = inputs(x=MAPS) + conv("x", "y") + layer("Dropout", "y", "y", name="drop")
    line = f"-phase TEST -iterations 1 -model {write(text)}"
    drop = cli(f"time -format json {line}").json["layers"][-1]
    assert drop["forward"]["roofline_share"] is drop["backward"]["roofline_share"] is None
    assert "There is no work to limit" in cli(f"explain -layer drop {line}").out


def test_a_first_release_explanation_keeps_only_its_true_claims(cli):
    true = cli("report", DATA / "explanation-v1.json").out
    assert "inflates the input 11.1×" in true and re.search(r"forward +50 +64 +500 +4", true)
    depthwise = cli("report", DATA / "depthwise-explanation-v1.json").out
    assert "inflates" not in depthwise and "(M×K)" not in depthwise


def test_a_first_release_result_still_compares_though_its_counts_were_wrong(cli):
    assert cli("time -iterations 3 -output new.json -model", DATA / "mixed.prototxt").status == 0
    report = cli("compare -format json", DATA / "mixed-result-v1.json", "new.json").json
    old, new = (run["layers"][2]["backward"]["flops"] for run in report["runs"])
    assert old != new and report["comparisons"][0]["other_work"] is None


def test_layers_of_one_name_can_be_told_apart(cli, write):
    path = write(X + layer("ReLU", "x", "a", name="same") + layer("Mish", "a", "y", name="same"))
    assert re.search(r"^same \(2\) ", cli("explain -iterations 1 -model", path).out, re.M)
    for name, kind in (("same", "ReLU"), ("same (2)", "Mish")):
        done = cli("explain -iterations 1 -model", path, "-layer", name)
        assert f"({kind})" in done.out and "2 layers are named same" in done.err


def test_a_frozen_parameter_is_not_said_to_get_a_gradient(cli, write):
    done = cli("explain -iterations 1 -layer y -model", write(CONVOLUTIONS["bias alone"]))
    assert "gradients for its unfrozen parameters" in done.out
