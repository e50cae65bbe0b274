"""What the logs of each Caffe say, and what they leave unknown."""

import json
import re

import pytest

import layertime
from layertime.saved.files import load_record
from tests.helpers import DATA

LOGS = DATA / "logs"
LENET = (DATA / "caffe-lenet.log").read_text()


def text_of(name):
    return (LOGS / f"{name}.log").read_text()


def without(text, *unwanted):
    kept = [line for line in text.splitlines(True) if not any(part in line for part in unwanted)]
    return "".join(kept)


def times(result):
    return {layer.name: [timing.mean_ms for timing in layer.timings] for layer in result.layers}


@pytest.fixture
def load(write):
    return lambda text: layertime.load_result(write(text, "time.log"))


def test_an_aborted_run_leaves_nothing_in_the_next():
    result = layertime.load_result(LOGS / "stale-run.log")
    assert (result.net.name, result.net.batch) == ("plain", 4)
    assert round(result.forward_images_per_s) == 10493
    [note] = result.notes
    assert "run 1 of the log (crash) is left out, because it ends in a failure" in note


@pytest.mark.parametrize(
    "stop", ["state {", "Setting up conv2", "Performing Backward", "Iteration: 3", "ip1\tback"]
)
def test_nor_does_ctrl_c_on_the_same_net(load, stop):
    first = LENET[: LENET.index(stop)].replace("Top shape: 64", "Top shape: 64 1")
    result = load(f"{first}^C\n{LENET}")
    assert "run 1 of the log (LeNet) is left out" in result.notes.pop()
    assert result == load(LENET)


def test_nor_does_an_aborted_run_lend_its_start_to_a_cut_one(write):
    log = write(LENET[: LENET.index("Setting up conv2")] + "\n" + text_of("cut-start"), "time.log")
    result = layertime.report(log, batch=8)
    assert (result.net.batch, result.machine["device"]) == (8, "unknown")


def test_report_compares_the_runs_of_a_log(cli, write):
    log = write(text_of("several-runs") + LENET[: LENET.index("Iteration: 3")], "all.log")
    report = cli("report -format json", log).json
    runs = [(r["net"]["name"], r["net"]["batch"], r["machine"]["device"]) for r in report["runs"]]
    assert runs == [("alpha", 8, "gpu 0"), ("beta", 2, "cpu")]
    assert "note: run 3 of the log (LeNet) is left out" in cli("report", log).err
    assert len(cli("report -format json", log, LOGS / "prefix.log").json["runs"]) == 3


def test_the_others_take_its_last_run_with_a_note(cli):
    log, note = LOGS / "several-runs.log", "holds 2 finished runs, and this is the last"
    result = layertime.load_result(log)
    assert result.net.name == "beta" and note in result.notes[0]
    done = cli("report -format caffe", log)
    assert done.status == 0 and "stem\tforward" in done.err and "c1\t" not in done.err
    assert note in done.err
    done = cli("compare -format json", log, LOGS / "prefix.log")
    assert [run["net"]["name"] for run in done.json["runs"]] == ["beta", "alpha"]
    assert note in done.err
    assert "takes only a log's last" in cli("compare", log).err


def test_only_the_last_run_must_show_its_batch(load):
    table = LENET[LENET.index("*** Benchmark begins") :]
    assert "-batch" in load(table + LENET).notes[0]
    with pytest.raises(layertime.InputError, match=r"run 2 .* Pass `batch`"):
        load(LENET + table)


def test_what_a_cut_log_does_not_say_is_unknown(cli):
    result = cli("report -batch 8 -format json", LOGS / "cut-start.log").json
    settings = [result["settings"][key] for key in ("gradients", "phase", "precision")]
    assert [result["machine"]["device"], *settings] == ["unknown"] * 4
    table = cli("report -batch 8", LOGS / "cut-start.log").out
    assert re.search(r"device +unknown", table) and "unknown precision" in table
    assert "unknown gradients" in table and "phase unknown" in table
    both = cli("compare -batch 8 -format json", LOGS / "cut-start.log", LOGS / "prefix.log").json
    assert "does not say which gradients" in both["comparisons"][0]["other_work"]
    assert not any("unknown" in fact for fact in both["comparisons"][0]["differences"])


def test_the_batch_flag_outweighs_a_later_layer_but_not_the_input(cli):
    both = cli("report -batch 2 -format json", LOGS / "cut-start.log", LOGS / "prefix.log").json
    assert [run["net"]["batch"] for run in both["runs"]] == [2, 8]
    assert cli("report", LOGS / "cut-start.log").status == 2


def test_a_log_cut_inside_its_echo_keeps_the_later_types(load):
    result = load(LENET[LENET.index('  name: "conv1"') :])
    assert [layer.type for layer in result.layers[:3]] == ["", "", "Pooling"]
    assert result.settings.gradients == "unknown" and result.net.name.endswith("time.log")


def test_a_recurrent_layers_inner_net_is_not_the_outer_one():
    result = layertime.load_result(LOGS / "recurrent-log.log")
    assert result.settings.gradients == "parameters" and result.warnings == []
    assert [(layer.name, layer.type, layer.shape) for layer in result.layers[1:]] == [
        ("cont", "Input", [2, 3]),
        ("memory", "LSTM", [2, 3, 4]),
    ]


@pytest.mark.parametrize(
    ("count", "precision"), [(0, "fp32"), (1, "fp32"), (2, "mixed"), (4, "fp16")]
)
def test_nvcaffe(load, count, precision):
    result = load(text_of("nvcaffe").replace("Ftype:FLOAT ", "Ftype:FLOAT16 ", count))
    assert (result.net.name, result.net.batch, result.layers[1].shape) == (
        "alpha",
        8,
        [8, 16, 30, 30],
    )
    assert (result.settings.precision, result.machine["device"]) == (precision, "gpu 0")
    assert result.totals.backward_samples_ms == [10.001]


@pytest.mark.parametrize("name", ["zero-backward", "forward-only"])
def test_backward_did_not_run(cli, name):
    result = layertime.load_result(LOGS / f"{name}.log")
    assert (result.totals.forward_samples_ms, result.images_per_s) == ([6.002], None)
    assert (result.settings.backward, times(result)["c1"]) == ("none", [4.5])
    assert result.settings.gradients == "none"
    assert "Forward + backward" not in cli("report", LOGS / f"{name}.log").out


def test_intels_exact_forward_passes_replace_whole_milliseconds(load):
    text = re.sub(r"forward time: [\d.]+", "forward time: 6", text_of("forward-only"))
    exact = "###0:6.001 ms.\n###1:6.002 ms.\n###2:6.003 ms.\nAverage Forward"
    result = load(text.replace("Average Forward", exact))
    assert (result.samples_ms, result.totals.resolution_ms) == ([6.001, 6.002, 6.003], 0)


def test_three_digit_exponents():
    dropped = layertime.load_result(LOGS / "dropped-row.log")
    assert times(dropped)["data"] == [4.2e11, 0.001] and "can't be right" in dropped.notes[0]
    assert times(layertime.load_result(LOGS / "windows-exponent.log"))["data"] == [0.002, 2e-5]


def test_a_line_that_powershell_wrapped():
    result = layertime.load_result(LOGS / "wrapped.log")
    assert len(result.layers) == 9 and result.warnings == []
    assert list(times(result).values())[3] == [4.4572, 4.1824]


@pytest.mark.parametrize(
    "text",
    [
        without(LENET, "conv2\t"),
        without(LENET, "conv2\tforward"),
        without(LENET, "conv2\tbackward"),
        *(LENET.replace("4.4572", bad) for bad in ("nan", "-1.#IND", "-4", "4,4572", "1e999")),
    ],
    ids=range(8),
)
def test_a_layer_without_readable_times_is_a_warning(cli, write, text):
    result = layertime.load_result(write(text, "lost.log"))
    assert "conv2" in result.warnings[0] and times(result)["pool2"] == [0.9828, 0.0002]
    assert (len(result.layers), result.net.untimed) == (8, ["conv2"])
    report = cli("compare -format json lost.log", DATA / "caffe-lenet.log").json
    assert report["comparisons"][0]["speedup"] == 1


def test_an_unreadable_iteration_is_a_warning(load):
    assert "only 4 of the log's 5" in load(LENET.replace("time: 16 ms", "time: ? ms")).warnings[0]


LOG_2014 = text_of("log2014")


@pytest.mark.parametrize(
    "text",
    [
        LOG_2014,
        LOG_2014.replace("milliseconds", "milli seconds").replace("device ID", "device id"),
        re.sub(r"([\d.]+) milliseconds", lambda m: f"{float(m[1]) / 1000} seconds", LOG_2014),
        "Testing for 10Iterations.\nUsing GPU\nUsing Device_id=0\n"
        + without(LOG_2014, "Testing for", "Use GPU"),
        LOG_2014.replace("layer {", "layers {").replace('"InnerProduct"', "INNER_PRODUCT"),
    ],
    ids=["milliseconds", "milli seconds", "seconds", "net_speed_benchmark", "enums"],
)
def test_logs_of_2014_give_sums_with_backward_in_reverse(load, text):
    result = load(text)
    assert (result.totals.forward_samples_ms, result.totals.backward_samples_ms) == ([6], [10])
    assert times(result) == {"c1": [4.5, 7.25], "r1": [0.25, 0.5], "f1": [1.25, 2.25]}
    assert (result.machine["device"], result.layers[2].type) == ("gpu 0", "InnerProduct")


def test_in_2014_layers_of_one_name_keep_their_own_times(load):
    result = load(LOG_2014.replace("f1", "c1"))
    assert [layer.backward.mean_ms for layer in result.layers] == [7.25, 0.5, 2.25]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (LOG_2014[: LOG_2014.index("f1\tbackward")], "no complete table"),
        (without(LOG_2014, "Testing for"), "not the number of iterations"),
        (LENET[: LENET.index("Average Backward")], "no complete table"),
        (LENET.replace("9.7922", "nan"), "total for forward that can't be read"),
        (without(LENET, "\t"), "only with -lt"),
        (LENET[: LENET.index("Performing Forward")] + "Starting Optimization", "from training"),
    ],
    ids=range(6),
)
def test_a_log_that_gives_no_result_says_why(load, text, message):
    with pytest.raises(layertime.InputError, match=message):
        load(text)


def test_a_windows_path_before_the_message():
    assert layertime.load_result(LOGS / "prefix.log").totals.forward_samples_ms == [6.002]


def test_a_log_of_the_first_release_reads_back():
    result = layertime.load_result(LOGS / "layertime-v1.log")
    assert (result.net.name, result.net.batch, result.machine["tool"]) == ("LeNet", 2, "layertime")
    assert (result.settings.conv, result.settings.gradients) == ("im2col", "all")
    assert (result.layers[3].type, result.layers[3].shape) == ("Convolution", [2, 50, 8, 8])


@pytest.mark.parametrize("name", ["cut-start", "whole-ms", "forward-only", "other-work"])
def test_rewriting_a_log_invents_and_loses_nothing(cli, name):
    def facts(result):
        layers = [(x.name, x.type, x.geometry, x.parameters, x.gradients) for x in result.layers]
        return result.machine, result.settings, result.totals.resolution_ms, layers

    log, batch = LOGS / f"{name}.log", 8 if name == "cut-start" else None
    assert cli("report -output again.log", log, *(["-batch", batch] if batch else [])).status == 0
    assert facts(layertime.load_result("again.log")) == facts(load_record(str(log), batch))


WORK = text_of("other-work")


@pytest.mark.parametrize(
    ("after", "stray"),
    [
        ("Iteration: 2", "MyLayer forward: called"),
        ("Iteration: 2", "MyLayer forward: 3 ms."),
        ("Iteration: 5", "Total Time: 0.5 seconds"),
        ("Use CPU", "Using GPU memory pool: off"),
        ("Creating Layer c1", "Using GPU"),
        ("c1\tforward", "Testing for 7 iterations."),
    ],
)
def test_another_programs_line_changes_nothing(load, after, stray):
    noisy = re.sub(f"{after}.*\n", lambda line: f"{line[0]}{stray}\n", WORK, count=1)
    assert noisy != WORK and load(noisy) == load(WORK)


@pytest.mark.parametrize("form", ["+{}", "-{}", "#{}", "{}^M", "{}<br>"])
def test_marks_that_touch_each_line_change_nothing(load, form):
    assert load("\n".join(map(form.format, WORK.splitlines()))) == load(WORK)


def test_a_shape_without_its_layer_only_hints_at_the_batch(load):
    with pytest.raises(layertime.InputError, match=r"Pass `batch`\. .* suggests 4"):
        load("".join(re.findall(r".*(?:caffe\.cpp|Top shape).*\n", WORK)))


@pytest.mark.parametrize("order", [1, -1])
def test_a_log_that_starts_in_its_table_may_lack_rows(cli, write, order):
    files = [write(WORK, "whole.log"), write("".join(WORK.splitlines(True)[-7:]), "cut.log")]
    report = cli("compare -batch 4 -format json", *files[::order]).json
    whole, cut = report["runs"][::order]
    assert cut["net"]["may_lack_layers"] and not whole["net"]["may_lack_layers"]
    assert any("first rows" in each for each in cut["warnings"]) and not whole["warnings"]
    assert {layer["change"] for layer in report["comparisons"][0]["layers"]} == {"none"}


def test_a_batch_that_no_log_takes_is_refused(cli, write):
    done = cli("report -batch 16", write(WORK, "time.log"))
    assert done.status == 2 and "-batch 16 has no effect" in done.err
    assert cli("report -batch 4", write(WORK, "time.log")).status == 0


def test_an_older_run_does_not_pass_the_gate_for_one_that_crashed(cli, write):
    crashed = "".join(WORK.splitlines(True)[:50])
    files = write(WORK, "old.log"), write(WORK + crashed, "new.log")
    done = cli("compare -fail-if-slower 10", *files)
    assert done.status == 2 and "its last run did not finish" in done.err
    assert cli("compare", *files).status == 0
    assert (
        cli("compare -fail-if-slower 900", files[0], write(crashed + WORK, "new.log")).status == 0
    )


def test_one_output_does_not_change_another(cli, write, tmp_path):
    log = write(WORK + LENET, "two.log")
    assert cli("report -output every.json -output last.log", log).status == 0
    assert len(json.loads((tmp_path / "every.json").read_text())["runs"]) == 2
    assert layertime.load_result(tmp_path / "last.log").net.name == "LeNet"
    refused = cli("report -output both.log -output both.json", log, write(WORK, "one.log"))
    assert refused.status == 2 and (tmp_path / "both.json").exists()


def test_a_tiny_gap_has_no_sign(cli):
    assert "a gap of 0.000 ms (0.0%)" in cli("report -details", LOGS / "windows-exponent.log").out
