"""What every output says of an engine that is wrong, that never ran, or whose work is unknown."""

import json

import numpy as np
import pytest

import layertime
from layertime.reports.kinds import plot_named
from layertime.reports.pages.verdicts import speedup_cells
from layertime.results.statistics import Speedup
from tests.helpers import conv, inputs

NET = inputs(x=(5, 3, 4, 6)) + conv("x", "y", "num_output: 2 kernel_size: 1")
QUICK = {"iterations": 3, "inference": True}
pytestmark = pytest.mark.filterwarnings("ignore:.*(is wrong in|computes wrong results)")


def forward(x, w, conv):
    return np.einsum("nchw,fc->nfhw", x, w[:, :, 0, 0])


@pytest.fixture(autouse=True)
def _engines():
    layertime.register_engine("right", forward)
    layertime.register_engine("wrong", lambda x, w, conv: 2 * forward(x, w, conv))
    layertime.register_engine("choosy", forward, supports=lambda conv: False)


def words(result):
    return " ".join(str(result).split())


@pytest.mark.parametrize("rivals", [["im2col", "choosy"], ["choosy", "right"]])
def test_one_that_takes_no_layer_gets_no_verdict(rivals, tmp_path):
    layertime.save_result(layertime.compare(NET, conv=rivals, **QUICK), tmp_path / "race.json")
    race = layertime.report(tmp_path / "race.json")
    [pair] = race.comparisons
    assert (pair.speedup, pair.verdict, pair.agrees) == (None, "unknown", None)
    assert "choosy took no layer: other kernels ran, and it gets no verdict." in words(race)
    assert "images/s: choosy" not in race._repr_html_()


def test_nor_does_a_built_in_one():
    race = layertime.compare(NET, conv=["im2col", "winograd"], **QUICK)
    assert race.comparisons[0].speedup is None and "winograd took no layer" in words(race)


def test_a_race_between_models_does_not_need_the_engine():
    race = layertime.compare(NET, NET + " ", conv="choosy", **QUICK)
    assert race.comparisons[0].speedup > 0 and "took no layer" not in words(race)


def test_one_that_takes_no_layer_leads_no_sweep():
    sweep = layertime.sweep(NET, {"batch": [1]}, conv=["right", "choosy"], **QUICK)
    assert with_times(sweep, 100, 1).crossover() == "No verdict at any batch tried."
    assert "choosy (took no layer)" in words(sweep)
    sweep.runs[1].layers[-1].engine = "choosy"
    assert sweep.crossover() == "choosy is faster at every batch tried."


def with_times(sweep, *times):
    for run, ms in zip(sweep.runs, times, strict=True):
        run.totals.forward_samples_ms = [ms] * 3
    return sweep


def test_nor_does_a_built_in_one_lead_a_sweep():
    sweep = layertime.sweep(NET, {"batch": [1]}, conv=["winograd", "right", "im2col"], **QUICK)
    assert with_times(sweep, 1, 10, 100).crossover().startswith("right is fastest at every batch")
    assert with_times(sweep, 1, 10, 10).crossover() == "No clear lead at any batch tried."


def test_a_lone_engines_best_point_is_one_that_it_ran():
    layer = {"input": (1, 2, 8, 8), "filters": 2, "conv": "winograd"}
    sweep = layertime.sweep(over={"kernel": [1, 3]}, **layer, **QUICK)
    assert with_times(sweep, 1, 100).crossover().endswith("came at kernel 3.")


def test_a_sweep_says_that_its_leader_beat_only_some():
    sweep = layertime.sweep(NET, {"batch": [1]}, conv=["wrong", "right", "im2col"], **QUICK)
    assert with_times(sweep, 1, 10, 100).crossover() == (
        "right is fastest at every batch tried, of the runs that get a verdict."
    )


def test_two_runs_of_one_that_takes_no_layer_get_no_verdict_either():
    rivals = [("choosy", 2), ("choosy", 4), ("im2col", 2)]
    nets = [layertime.Net(NET, conv=name, batch=batch) for name, batch in rivals]
    race = layertime.compare(*nets, **QUICK)
    assert [pair.speedup for pair in race.comparisons] == [None, None]
    assert "baseline" not in words(race)


@pytest.mark.parametrize("first", ["choosy", "wrong"])
def test_a_baseline_without_a_verdict_is_named_as_the_cause(first):
    race = layertime.compare(NET, conv=[first, "im2col", "right"], **QUICK)
    assert f"none either, because {first} is their baseline" in words(race)


@pytest.mark.parametrize("error", [0.5, None])
def test_a_wrong_run_stays_wrong_in_a_log_and_a_trace(cli, tmp_path, error):
    [run] = layertime.explain(NET, conv="wrong", **QUICK).runs
    [wrong] = run.wrong_layers
    wrong.layer, wrong.array, wrong.error = "a b=é;%20", "data gradient", error
    layertime.save_result(run, tmp_path / "run.json")
    cli("report run.json -output run.log -output run.trace.json")
    assert layertime.load_result(tmp_path / "run.log").wrong_layers == [wrong]
    assert cli("compare run.log run.log").status == 1
    [title, *_] = json.loads((tmp_path / "run.trace.json").read_text())["traceEvents"]
    assert title["args"]["name"].endswith("(wrong results)")


def test_a_log_is_not_credited_to_one_that_never_ran(cli, tmp_path):
    for asked, credited in {"choosy": "im2col", "right": "right"}.items():
        [run] = layertime.explain(NET, conv=asked, **QUICK).runs
        layertime.save_result(run, tmp_path / "run.json")
        cli("report run.json -output run.log")
        assert layertime.load_result(tmp_path / "run.log").settings.conv == credited


@pytest.mark.parametrize(
    "command",
    [
        "time",
        "sweep -over batch=2",
        "explain",
        "explain -layer y",
        "compare -model other.prototxt",
    ],
)
def test_a_command_writes_its_report_and_fails_and_so_does_reading_that(cli, write, command):
    write(NET), write(NET, "other.prototxt")
    line = f"{command} -model net.prototxt -iterations 3 -inference -conv wrong -output saved.json"
    for done in (cli(line), cli("report saved.json")):
        assert done.status == 1 and "wrong results" in done.out
        assert "computes wrong results" in done.err.split("error: ")[-1]


def test_every_function_warns_and_returns_its_result(tmp_path):
    def warned(function, *arguments, **keywords):
        with pytest.warns(UserWarning, match="computes wrong results") as caught:
            result = function(*arguments, **keywords)
        assert caught[-1].filename == __file__
        return result

    run = warned(layertime.time_net, layertime.Net(NET, conv="wrong"), 3)
    layertime.save_result(run, saved := tmp_path / "run.json")
    assert warned(layertime.load_result, saved).wrong_layers
    assert warned(layertime.report, saved).wrong_layers
    warned(layertime.compare, saved, run)
    warned(layertime.compare, NET, conv=["right", "wrong"], **QUICK)
    warned(layertime.sweep, NET, {"batch": [1]}, conv="wrong", **QUICK)
    warned(layertime.explain, NET, conv="wrong", **QUICK)


def test_a_wrong_run_is_marked_in_every_form():
    explanation = layertime.explain(NET, conv="wrong", **QUICK)
    assert "wrong computes wrong results" in words(explanation)
    for result in (explanation, explanation.runs[0]):
        assert [row["wrong_results"] for row in result.records()] == [False, True]
        assert "(wrong results)" in result.plot().get_suptitle()
        assert "images/s forward (wrong results)" in result._repr_html_()


def test_a_wrong_rival_is_marked_in_records_and_legends():
    explanation = layertime.explain(NET, "y", **QUICK)
    marked = {row["engine"] for row in explanation.records() if row["wrong_results"]}
    assert marked == {"wrong"}
    rivals = {"conv": ["right", "wrong"], **QUICK}
    sweep = layertime.sweep(NET, {"batch": [1]}, **rivals)
    assert [row["wrong_results"] for row in sweep.records()] == [False, True]
    for result in (explanation, sweep, layertime.compare(NET, **rivals)):
        names = [text.get_text() for text in result.plot("samples").legends[0].get_texts()]
        assert [name[:5] for name in names if name.count("(wrong results)") == 1] == ["wrong"]


def test_a_sweep_names_no_wrong_point_the_fastest():
    sweep = layertime.sweep(NET, {"batch": [1, 2]}, conv="wrong", **QUICK)
    assert sweep.crossover().startswith("Every point computes wrong results")
    sweep.runs[0].wrong_layers, sweep.runs[0].totals.forward_samples_ms = [], [1000] * 3
    assert sweep.crossover() == (
        "The most images/s of the runs that get a verdict, 1.00, came at batch 1."
    )


@pytest.mark.parametrize(("engine", "is_counted"), [("right", False), ("im2col", True)])
def test_flops_that_are_not_counted_are_not_called_executed(engine, is_counted):
    explanation = layertime.explain(NET, conv=engine, **QUICK)
    caption = plot_named(explanation, "roofline").caption
    assert caption.startswith("Forward, by the FLOPs really executed. ") == is_counted
    assert ("For y they are not" in caption) != is_counted
    assert ("the arithmetic of right is not counted" in words(explanation)) != is_counted


def test_a_very_slow_rival_keeps_two_digits():
    cells = speedup_cells(Speedup(speedup=0.00123, low=0.0009, high=0.0016, verdict="slower"))
    assert cells == ["0.0012×", "0.0009–0.0016", "slower"]
