"""Which runs get no verdict."""

from dataclasses import replace

import pytest

from layertime.results.result import WrongLayer
from layertime.results.verdicts import RAN_EAGERLY, TOOK_NO_LAYER, WRONG, why_no_verdict
from tests.helpers import result_of


def run_of(asked, ran, **settings):
    run = result_of({"conv": [1.0]})
    run.layers[0].engine, run.settings = ran, replace(run.settings, conv=asked, **settings)
    return run


PLAIN, BUSY, IDLE = run_of("im2col", "im2col"), run_of("dft", "dft"), run_of("dft", "im2col")
EAGER = run_of("im2col", "im2col", launch="eager")
FELL_BACK = run_of("im2col", "im2col", launch="eager", why_eager="a layer reads its data")
FAULTY = replace(IDLE, wrong_layers=[WrongLayer(layer="c", engine="", array="", tolerance=1)])


@pytest.mark.parametrize(
    ("run", "other", "in_a_comparison", "in_a_sweep"),
    [
        (BUSY, PLAIN, "", ""),
        (IDLE, PLAIN, TOOK_NO_LAYER, TOOK_NO_LAYER),
        (IDLE, BUSY, "", TOOK_NO_LAYER),
        (IDLE, IDLE, "", ""),
        (FELL_BACK, EAGER, RAN_EAGERLY, RAN_EAGERLY),
        (FELL_BACK, FELL_BACK, "", ""),
        (FAULTY, PLAIN, WRONG, WRONG),
    ],
)
def test_the_reason_depends_on_the_race(run, other, in_a_comparison, in_a_sweep):
    assert why_no_verdict(run, [run, other]) == in_a_comparison
    assert why_no_verdict(run, [run, other], is_sweep=True) == in_a_sweep


def test_without_a_race_only_wrong_results_count():
    assert [why_no_verdict(run) for run in (IDLE, FELL_BACK, FAULTY)] == ["", "", WRONG]
