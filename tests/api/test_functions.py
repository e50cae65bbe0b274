"""`time`, `inspect`, `explain`, `compare`, `sweep` and `report` as Python functions."""

import os
import warnings
from unittest import mock

import numpy as np
import pytest

import layertime
from layertime import InputError
from layertime.options.table import options_of
from tests.helpers import DATA, SMALL_CAFFENET, conv, inputs, layer, result_of

QUICK = {"iterations": 3, "warmup": 0}
TINY = inputs(x=(2, 3, 8, 8)) + conv("x", "y")  # 4 filters of 3×3, pad 1


def test_inspect_counts_as_by_hand():
    found = layertime.inspect(TINY, batch=5)
    assert found.blobs == {"x": [5, 3, 8, 8], "y": [5, 4, 8, 8]}
    assert (found.parameters, found.forward_macs) == (4 * 27 + 4, 5 * 64 * 4 * 27)


@pytest.mark.parametrize("name", ["time", "inspect", "explain", "compare", "sweep", "report"])
def test_every_flag_is_a_keyword_or_says_what_to_use_instead(name):
    def remedy_for(keyword):
        with pytest.raises(InputError, match=f"no keyword {keyword}") as refusal:
            getattr(layertime, name)("lenet", **{keyword: 1})
        return refusal.value.problems[0].remedy

    for_output = {"format", "output", "plot", "fail_if_slower"} & set(options_of(name))
    assert all("result" in remedy_for(keyword) for keyword in for_output)
    taken = remedy_for("nonesuch").removeprefix("It takes ").rstrip(".").split(", ")
    assert set(taken) == set(options_of(name)) - for_output


def test_time_is_the_command(cli, small):
    line = "-batch 3 -inference -conv dft -iterations 2 -warmup 0 -epoch-size 30 -label mine"
    saved = cli(f"time -model small.prototxt {line} -format json").json
    flags = {"batch": 3, "inference": True, "conv": "dft", "epoch_size": 30, "label": "mine"}
    for model in (small, SMALL_CAFFENET, layertime.Net(small, batch=5)):
        run = layertime.time(model, iterations=2, warmup=0, **flags)
        assert vars(run.settings) == {key: saved["settings"][key] for key in vars(run.settings)}
        assert (run.label, run.net.batch, run.settings.epoch_size) == ("mine", 3, 30)
        assert (run.settings.conv, run.settings.iterations, run.backward_s) == ("dft", 2, None)


def test_time_has_the_documented_defaults():
    for run in (layertime.time(TINY), layertime.time_net(layertime.Net(TINY))):
        settings = run.settings
        assert (settings.iterations, settings.warmup, settings.conv) == (50, 1, "im2col")
        assert (settings.phase, settings.backward, settings.precision) == ("TRAIN", "full", "fp32")


def test_top_shortens_the_tables_as_the_flag_does_and_nothing_else(cli, tmp_path):
    run = layertime.time(SMALL_CAFFENET, top=2, **QUICK)
    assert "9 other layers" in str(run) and "9 other layers" in run._repr_html_()
    assert len(run.records()) == len(run.layers) == 11
    layertime.save_result(run, tmp_path / "a.json")
    assert str(run).startswith(cli("report a.json -top 2").out.rstrip())
    assert str(layertime.report("a.json", top=2)) == str(run)
    assert "other layers" in str(layertime.compare(run, run, top=2))
    for whole in (layertime.report("a.json"), layertime.report("a.json", top="all")):
        assert "other layers" not in str(whole)


def test_keywords_reach_the_run():
    [run] = layertime.explain(
        SMALL_CAFFENET, batch=3, width=2, inference=True, conv="dft", precision="fp64", **QUICK
    ).runs
    settings = run.settings
    assert (settings.phase, settings.backward, settings.conv) == ("TEST", "none", "dft")
    assert (settings.precision, settings.iterations, settings.warmup) == ("fp64", 3, 0)
    assert run.layers[1].shape == [3, 16, 15, 15]


def test_explain_takes_a_layer_or_a_lone_convolution():
    of_layer = layertime.explain(SMALL_CAFFENET, "conv2", **QUICK)
    lone = layertime.explain(
        input=(4, 8, 7, 7), kernel=3, filters=np.int64(12), pad=(1, 1), group=2, **QUICK
    )
    assert of_layer.macs == lone.macs == 4 * 49 * 12 * (4 * 9)
    assert [run.layers[-1].engine for run in lone.runs] == ["im2col", "winograd", "dft"]


def test_a_padding_of_zero_is_a_value():
    assert layertime.explain(input=[1, 1, 5, 5], kernel=3, filters=1, pad=0, **QUICK).macs == 81


@pytest.mark.parametrize(
    ("lists", "labels"),
    [
        ({}, ["im2col", "winograd", "dft"]),
        ({"conv": ["dft", "im2col"]}, ["dft", "im2col"]),
        ({"conv": "dft,im2col"}, ["dft", "im2col"]),
        ({"fuse": [False, True]}, ["unfused", "fused"]),
        ({"fuse": ["on", "off"]}, ["fused", "unfused"]),
        ({"precision": ("fp32", "fp64"), "devices": "cpu"}, ["fp32", "fp64"]),
    ],
    ids=str,
)
def test_compare_takes_lists(lists, labels):
    found = layertime.compare(SMALL_CAFFENET, **lists, **QUICK)
    assert found.labels == labels and all(pair.agrees for pair in found.comparisons)
    assert [run.settings.fuse for run in found.runs] == [name == "fused" for name in labels]


def test_compare_takes_models_of_every_kind(small):
    net = layertime.Net('name: "mine"' + TINY)
    for found in (
        layertime.compare(small, TINY, "lenet", net, batch=2, **QUICK),
        layertime.compare([small, TINY, "lenet", net], batch=2, **QUICK),
        layertime.compare(model=[small, TINY, "lenet", net], batch=2, **QUICK),
    ):
        assert found.labels == ["small.prototxt", "net", "lenet", "mine"] and found.interleaved


def test_a_net_brings_its_keywords_and_others_replace_them():
    nets = [layertime.Net(TINY, conv=engine, batch=5) for engine in ("im2col", "dft")]
    found = layertime.compare(*nets, inference=True, **QUICK)
    assert found.labels == ["net im2col", "net dft"]
    assert [(run.net.batch, run.layers[1].engine, run.backward_s) for run in found.runs] == [
        (5, "im2col", None),
        (5, "dft", None),
    ]
    assert layertime.inspect(nets[0], batch=7).batch == 7


def test_compare_takes_results_and_saved_files(tmp_path):
    old, new = result_of({"a": [9.9, 10, 10.1] * 5}), result_of({"a": [4.95, 5, 5.05] * 5})
    new.label = "new"
    layertime.save_result(old, tmp_path / "old.json")
    found = layertime.compare(tmp_path / "old.json", new)
    [pair] = found.comparisons
    assert found.labels == ["old.json", "new"] and not found.interleaved
    assert pair.speedup == pytest.approx(2) and pair.low < 2 < pair.high
    assert pair.verdict == "faster"
    assert layertime.compare(new, old).comparisons[0].verdict == "slower"


@pytest.mark.parametrize(
    "over", [{"batch": [4, 1]}, {"batch": np.array([1, 4])}, {"batch": range(1, 5, 3)}, "batch=1,4"]
)
def test_sweep_takes_any_list_of_values(over):
    found = layertime.sweep(TINY, over=over, conv=["im2col", "dft"], **QUICK)
    assert [(run.net.batch, run.settings.conv) for run in found.runs] == [
        (1, "im2col"),
        (1, "dft"),
        (4, "im2col"),
        (4, "dft"),
    ]


def test_sweep_takes_a_lone_convolution():
    found = layertime.sweep(input=(1, 2, 9, 9), filters=3, over={"kernel": [1, 5]}, **QUICK)
    assert [run.layers[-1].shape for run in found.runs] == [[1, 3, 9, 9], [1, 3, 5, 5]]


def test_a_plugin_keyword_imports_the_file(plugins, write):
    file = write("import layertime\nlayertime.register_layer('Twice', lambda x: 2 * x)", "p.py")
    found = layertime.inspect(TINY + layer("Twice", "y", "z"), plugin=file)
    assert found.layers[-1].engine == "plugin"


def test_report_opens_what_the_functions_saved(tmp_path):
    for made in (
        layertime.explain(TINY, **QUICK),
        layertime.explain(TINY, "y", **QUICK),
        layertime.compare(TINY, **QUICK),
        layertime.sweep(TINY, {"batch": [1, 2]}, **QUICK),
    ):
        layertime.save_result(made, tmp_path / "saved.json")
        assert layertime.report(tmp_path / "saved.json") == made
    assert layertime.report(DATA / "result-v1.json") == layertime.load_result(
        DATA / "result-v1.json"
    )


def test_a_warning_about_the_model_points_to_the_callers_line():
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        layertime.explain(TINY + "colour: 3", "y", **QUICK)
    assert [(each.filename, "colour" in str(each.message)) for each in seen] == [(__file__, True)]


def test_the_functions_print_nothing(capsys):
    layertime.compare(TINY, **QUICK)
    assert capsys.readouterr() == ("", "")


RESULT = result_of({"a": [1.0]})


@pytest.mark.parametrize(
    ("function", "given", "flags", "message"),
    [
        ("time", [TINY], {"top": 0}, "^top="),
        ("time", [TINY], {"top": "3"}, "^top="),
        ("time", [TINY], {"repeats": 0}, "^repeats must"),
        ("time", [TINY], {"devices": "cpu"}, "no keyword devices"),
        ("inspect", [None], {}, "^model is missing"),
        ("inspect", [3], {}, "model must be"),
        ("inspect", [TINY], {"batchsize": 2}, "Did you mean batch"),
        ("inspect", [TINY], {"conv": ["im2col", "dft"]}, "use compare"),
        ("inspect", [TINY], {"fuse": [True, False]}, "use compare"),
        ("inspect", [TINY], {"inference": True, "phase": layertime.TRAIN}, "`phase` is TRAIN"),
        ("explain", [TINY, 1], {}, "layer must be"),
        ("explain", [TINY, "z"], {}, "no layer named z"),
        ("explain", [TINY], {"weights": "none.caffemodel"}, "no such file"),
        ("explain", [TINY], {"output": "a.html"}, "save_result"),
        ("explain", [TINY], {"kernel": 3}, "Give either `model`"),
        ("explain", [], {"input": (1, 1, 4, 4), "kernel": 2.5, "filters": 1}, "^kernel must be"),
        ("compare", [], {}, "nothing to compare"),
        ("compare", [TINY], {"conv": "dft"}, "only one rival"),
        ("compare", [TINY], {"conv": [1, 2]}, "^conv must be"),
        ("compare", [TINY], {"devices": [None, 0]}, "each of `devices`"),
        ("compare", [RESULT], {}, "only one result"),
        ("compare", [RESULT, TINY], {}, "time it first"),
        ("compare", [RESULT, RESULT], {"conv": "dft"}, "`conv` cannot change them"),
        ("sweep", [TINY], {}, "^over is missing"),
        ("sweep", [TINY, [1, 2]], {}, "over must be a mapping"),
        ("sweep", [TINY, {"batch": [1], "width": [1]}], {}, "one setting, but over has 2"),
        ("sweep", [TINY, {"batches": [1]}], {}, "Did you mean batch"),
        ("sweep", [TINY, {"batch": 8}], {}, "a list of values"),
        ("sweep", [TINY, {"batch": []}], {}, "is empty"),
        ("sweep", [TINY, {"batch": [1.5]}], {}, "each batch in over must be a whole number"),
        ("sweep", [TINY, {"kernel": [1]}], {}, "lone convolution"),
        ("report", [None], {}, "file must be"),
    ],
)
def test_bad_arguments_are_refused(function, given, flags, message):
    with pytest.raises(InputError, match=message):
        getattr(layertime, function)(*given, **flags)


def test_an_unknown_keyword_is_also_a_type_error():
    with pytest.raises(TypeError):
        layertime.inspect("lenet", bach=2)


@pytest.mark.parametrize(
    "text",
    [TINY, "\ufeff" + TINY.replace("\n", "\r\n"), TINY.replace("\n", " ") + "# from a.prototxt"],
    ids=["plain", "windows", "one line"],
)
def test_net_takes_a_prototxts_text(text):
    assert layertime.Net(text).forward()["y"].shape == (2, 4, 8, 8)


def test_an_error_in_the_text_has_its_line():
    with pytest.raises(InputError, match=r"^<prototxt>:3:\d+: .*Convolusion"):
        layertime.Net(TINY + layer("Convolusion", "y", "z"))


def test_a_file_with_a_brace_in_its_name_is_a_file(write):
    path = os.fspath(write(TINY, "{net}"))
    assert layertime.Net(path).outputs == ["y"]
    with pytest.raises(InputError, match="no such file"):
        layertime.Net("nets/{name}.prototxt")


def test_a_command_never_takes_text(cli):
    assert "no such file" in cli("inspect -model ${MODEL}").err


@pytest.mark.parametrize(
    ("keywords", "labels"),
    [
        ({"fuse": True}, ["LeNet unfused", "LeNet fused"]),
        ({"precision": "fp64", "batch": 3}, ["LeNet fp32 batch 2", "LeNet fp64 batch 3"]),
        ({"conv": "dft", "width": 0.5}, ["LeNet im2col width 1", "LeNet dft width 0.5"]),
        ({}, ["LeNet", "LeNet (2)"]),
    ],
)
def test_nets_of_one_name_are_labelled_by_what_differs(keywords, labels):
    nets = [layertime.Net("lenet", **{"batch": 2} | each) for each in ({}, keywords)]
    assert layertime.compare(*nets, **QUICK).labels == labels


def test_a_phase_may_be_in_lower_case():
    [run] = layertime.explain(TINY, phase="test", **QUICK).runs
    assert run.settings.phase == "TEST"


def test_an_empty_model_is_missing():
    with pytest.raises(InputError, match=r"^model is missing"):
        layertime.compare("lenet", "")


def test_a_net_with_an_engine_of_its_own_is_one_rival():
    with pytest.raises(InputError, match="own engine"):
        layertime.compare(layertime.Net(TINY, conv="dft"))
    with pytest.raises(InputError, match=r"one rival\. List more, as in conv="):
        layertime.compare(layertime.Net(TINY), conv="dft")


def test_nets_of_two_phases_are_labelled_so():
    nets = [layertime.Net("lenet", phase, batch=2) for phase in ("TRAIN", "TEST")]
    assert layertime.compare(*nets, iterations=3).labels == ["LeNet TRAIN", "LeNet TEST"]


def test_devices_replace_the_gpu_of_a_net():
    net = layertime.Net(TINY)
    net._request = net._request.having(gpu=0)
    race = layertime.compare(net, devices=["cpu"], conv=["im2col", "dft"], **QUICK)
    assert [run.machine["device"] for run in race.runs] == ["cpu", "cpu"]


def test_explain_runs_for_about_five_seconds(monkeypatch):
    timed = mock.Mock(return_value=result_of({"a": [1]}))
    monkeypatch.setattr("layertime.measure.explain.time_plan", timed)
    layertime.explain(TINY)
    schedule = timed.call_args.args[2]
    assert (schedule.iterations, schedule.time_limit) == ("auto", 5)


def test_an_installed_plug_in_that_fails_is_a_warning(monkeypatch):
    monkeypatch.setattr("layertime.api.request.load_installed", lambda: ["It failed to load."])
    with pytest.warns(UserWarning, match="It failed to load"):
        layertime.inspect(TINY)


def test_logs_get_the_batch_and_keep_every_run(write):
    rows = ["*** Benchmark begins ***", "Testing for 1 iterations.", "Average time per layer: "]
    rows += ["fc\tforward: 2 ms.", "fc\tbackward: 3 ms.", "Average Forward pass: 2 ms."]
    rows += ["Average Backward pass: 3 ms.", "Total Time: 5 ms.", "*** Benchmark ends ***"]
    log = "".join(f"I0101 00:00:00.000000     1 caffe.cpp:1] {row}\n" for row in rows)
    one, two = write(log, "one.log"), write(log * 2, "two.log")
    for race in (layertime.report(two, batch=7), layertime.compare(one, one, batch=7)):
        assert [run.images_per_s for run in race.runs] == pytest.approx([1400, 1400])
