"""A rival that computes wrongly gets no verdict, `auto` drops it, and the command fails."""

import json
import re

import numpy as np
import pytest

from layertime.backends.cpu.convolution.dft import DftConvolution
from layertime.backends.cpu.kernels.elementwise import ActivationKernel
from layertime.measure import rivals
from layertime.verify.net import Findings
from layertime.verify.reference import agreement_of

QUICK = "-model small.prototxt -iterations 3"


def scale(array, factor):
    array *= factor


def swap_images(array):
    array[[0, -1]] = array[[-1, 0]]


FAULTS = {
    "slightly off": ("forward", "output", lambda t: scale(t.y, 1.001)),
    "one value of the last image": ("forward", "output", lambda t: t.y[-1, 3, 2].fill(0.1)),
    "images swapped": ("forward", "output", lambda t: swap_images(t.y)),
    "no bias": ("forward", "output", lambda t: np.subtract(t.y, t.b[:, None, None], out=t.y)),
    "not a number": ("forward", "output", lambda t: t.y[2].fill(np.nan)),
    "dx": ("backward", "data gradient", lambda t: scale(t.dx[-1], 0.9)),
    "dw": ("backward", "parameter gradient", lambda t: scale(t.dw[0], -1)),
    "db": ("backward", "parameter gradient", lambda t: scale(t.db, 2)),
}


@pytest.fixture
def spoil(monkeypatch, small):
    def call(fault, kind=DftConvolution):
        direction, _, harm = FAULTS[fault]
        method = getattr(kind, direction)

        def spoilt(kernel, t):
            method(kernel, t)
            if kernel.step.name == "conv2" or (
                kind is ActivationKernel and t.y.dtype == np.float64
            ):
                harm(t)

        monkeypatch.setattr(kind, direction, spoilt)

    return call


def test_right_rivals_agree(cli, small):
    report = cli(
        f"compare {QUICK} -conv im2col,winograd,dft -precision fp32,fp64 -format json"
    ).json
    assert [found["agrees"] for found in report["comparisons"]] == [True] * 5


@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_rival_is_reported_without_a_verdict(fault, spoil, cli):
    spoil(fault)
    page = "-output c.html" if fault in ("dw", "not a number") else ""  # it is slow to draw
    done = cli(f"compare {QUICK} -conv im2col,dft,winograd -output c.json {page}")
    sentence = f"dft computes wrong results, so it gets no verdict: the {FAULTS[fault][1]} of conv2"
    assert done.status == 1 and sentence in done.err and sentence in " ".join(done.out.split())
    wrong, right = json.loads(cli("report c.json -format json").out)["comparisons"]
    assert (wrong["agrees"], right["agrees"]) == (False, True) and right["low"]
    judged = [wrong, wrong["forward"], *wrong["layers"]]
    assert {(each["verdict"], each["speedup"]) for each in judged} == {("unknown", None)}
    assert cli("compare c.json -fail-if-slower 1e6").status == 1


def test_the_table_of_several_runs_still_gives_the_numerical_difference(cli, small):
    assert re.search(
        r"layer's output: winograd \de-0[5-8], dft \de-0[5-8]", cli(f"compare {QUICK}").out
    )


def test_a_wrong_baseline_is_the_one_that_is_named(spoil, cli):
    spoil("dx")
    done = cli(f"compare {QUICK} -conv dft,im2col")
    assert done.status == 1 and "error: dft computes wrong" in done.err
    assert "im2col computes" not in done.err


def test_other_layers_are_checked_when_more_than_the_engine_differs(spoil, cli):
    spoil("slightly off", ActivationKernel)
    done = cli(f"compare {QUICK} -precision fp32,fp64")
    assert done.status == 1 and "fp64 computes wrong results" in done.err
    assert "output of relu1" in done.err and "also wrong in relu2" in done.err


def test_a_large_layer_is_checked_against_im2col_in_double_precision(spoil, cli, monkeypatch):
    monkeypatch.setattr("layertime.verify.convolution.MOST_PLAIN_VALUES", 0)
    assert cli(f"compare {QUICK}").status == 0
    spoil("dw")
    assert cli(f"compare {QUICK}").status == 1


def test_it_wins_neither_a_sweep_nor_an_explanation(spoil, cli, monkeypatch):
    spoil("slightly off")
    done = cli(f"sweep {QUICK} -conv im2col,dft -over batch=2,4 -format json")
    assert done.status == 1 and "batch 4, dft computes wrong" in done.err
    assert [lead["label"] for lead in json.loads(done.out)["leads"]] == [None]
    assert "dft (wrong results)" in cli(f"sweep {QUICK} -conv im2col,dft -over batch=2").out
    done = cli(f"explain {QUICK} -layer conv2")
    [row] = [line for line in done.out.splitlines() if line.startswith("dft  ")]
    assert done.status == 1 and row.endswith("wrong results") and "dft takes" not in done.out


@pytest.mark.parametrize("fault", ["images swapped", "not a number", "dw"])
def test_auto_drops_it(fault, spoil, cli, monkeypatch):
    monkeypatch.setattr("layertime.measure.setup.fastest", lambda _, passes: list(passes)[-1])
    line = f"time {QUICK} -conv auto -format json"
    assert cli(line).json["layers"][5]["engine"] == "dft"
    spoil(fault)
    done = cli(line)
    result = json.loads(done.out)
    assert done.status == 1 and "error: -conv auto caught dft" in done.err
    assert result["layers"][5]["engine"] == "winograd" and not result["wrong_layers"]
    assert any(text.startswith("auto dropped dft for conv2") for text in result["warnings"])


def test_the_last_engine_that_auto_has_left_is_checked_too(spoil, cli, monkeypatch):
    spoil("dw")

    def leave_the_last(plan, device, kernels):
        return kernels[-1].engine, {"im2col": "its output is wrong"}

    monkeypatch.setattr("layertime.measure.setup.fastest_right", leave_the_last)
    [wrong] = json.loads(cli(f"time {QUICK} -conv auto -format json").out)["wrong_layers"]
    assert (wrong["layer"], wrong["engine"]) == ("conv2", "dft")


def test_rivals_in_blocks_keep_what_a_later_build_has_found(cli, small, monkeypatch):
    built = []

    def wrong_the_third_time(net, *_):
        built.append(net)
        wrong = {net.plan.steps[-1]: agreement_of(net.kernels[-1], 1.0)}
        return Findings(wrong if len(built) == 3 else {})

    monkeypatch.setattr(rivals, "verify_net", wrong_the_third_time)
    monkeypatch.setattr(rivals, "_fit_together", lambda *_: False)
    assert cli(f"compare {QUICK} -conv im2col,dft").status == 1
