import json
import os
import re
import subprocess
import sys

import pytest

import layertime
from layertime.cli.help import COMMANDS
from layertime.cli.parsing import read_line
from layertime.readers.files import bundled_nets
from tests.helpers import QUICK_CEILINGS, ROOT, conv, inputs, result_of

QUICK = "time -model small.prototxt -iterations 2"


def test_json_has_the_fixed_interface(cli, small):
    result = cli(f"{QUICK} -format json").json
    assert (result["format"], result["version"]) == ("layertime-result", 1)
    assert result["net"].items() >= {"name": "small", "batch": 4, "skipped": []}.items()
    assert (
        result["settings"].items()
        >= {"iterations": 2, "conv": "im2col", "backward": "full", "precision": "fp32"}.items()
    )
    conv2 = next(layer for layer in result["layers"] if layer["name"] == "conv2")
    forward, backward, totals = conv2["forward"], conv2["backward"], result["totals"]
    assert (
        forward["flops"]
        == forward["executed_flops"]
        == backward["flops"] / 2
        == 2 * 4 * 49 * 12 * 36
    )
    assert forward["stages_ms"].keys() - {"wait"} == {"im2col", "gemm", "bias"}
    assert backward["stages_ms"].keys() - {"wait"} == {
        "im2col",
        "weight_gemm",
        "data_gemm",
        "col2im",
        "bias",
    }
    assert forward.keys() == backward.keys() and len(forward["samples_ms"]) == 2
    assert totals["forward_s"] == pytest.approx(sum(totals["forward_samples_ms"]) / 1e3)
    assert totals["images_per_s"] == pytest.approx(8 / (totals["forward_s"] + totals["backward_s"]))
    assert forward["roofline_share"] > 0 and result["ceilings"]["gemm_flops_per_s"] > 0


@pytest.mark.parametrize("engine", ["winograd", "dft"])
def test_transformed_engines_report_their_stages_and_real_work(cli, write, engine):
    path = write(
        inputs(x=(16, 64, 13, 13)) + conv("x", "y", "num_output: 64 kernel_size: 5 pad: 2")
    )
    layer = cli(f"time -iterations 1 -format json -conv {engine} -model", path).json["layers"][1]
    assert (
        layer["engine"] == engine
        and layer["forward"]["executed_flops"] < layer["forward"]["flops"] / 2
    )
    assert layer["forward"]["stages_ms"].keys() >= {
        "input_transform",
        "weight_transform",
        "gemm",
        "output_transform",
    }


@pytest.mark.parametrize(
    "line",
    [
        "inspect -model lenet -batch 3 -format json",
        "inspect --model lenet --batch 3 --format json",
        "inspect -model=lenet -batch=3 -format=json --skip_unsupported=true",
        "--logtostderr=1 --model=lenet inspect --batch=3 --format=json -minloglevel 2 -phase test",
    ],
)
def test_flags_work_as_caffes_do(cli, line):
    assert cli(line).json["batch"] == 3


def test_the_caffe_format_goes_to_stderr(cli, small):
    done = cli(f"{QUICK} -format caffe")
    assert done.out == "" and "Average Forward pass" in done.err


@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("a.json", "{"),
        ("a.md", "# small"),
        ("a.csv", "layer,"),
        ("a.html", "<!DOCTYPE"),
        ("a.trace.json", '{"traceEvents'),
        ("a.txt", "small"),
    ],
)
def test_the_extension_picks_the_format_and_the_table_still_shows(
    cli, small, tmp_path, name, start
):
    assert "images/s" in cli(f"{QUICK} -output {name}").out
    assert (tmp_path / name).read_text(encoding="utf-8").startswith(start)


@pytest.mark.parametrize(("name", "start"), [("a.png", b"\x89PNG"), ("a.svg", b"<?xml")])
def test_plot(cli, small, tmp_path, name, start):
    assert cli(f"{QUICK} -plot {name}").status == 0
    assert (tmp_path / name).read_bytes().startswith(start)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("time", "-model is missing"),
        ("time -model cafenet", "no such file.* Did you mean caffenet"),
        ("time -model .", "is a folder"),
        ("time -model", "-model needs a value"),
        ("time lenet", "lenet belongs to no flag"),
        ("models lenet vgg16", "vgg16 belongs to no flag"),
        ("report", "FILES"),
        ("help tiem", "Did you mean time"),
        (f"{QUICK} -inference=maybe", "-inference must be"),
        ("compare -model= -model lenet", "-model is missing"),
        ("tiem", "Did you mean time"),
        (f"{QUICK} -iteration 3", "Did you mean -iterations"),
        (f"{QUICK} -iterations 0", "-iterations"),
        (f"{QUICK} -iterations many", "-iterations"),
        (f"{QUICK} -batch -1", "-batch must be"),
        (f"{QUICK} -threads x", "-threads must be"),
        (f"{QUICK} -shape data", "is not a shape"),
        (f"{QUICK} -memory lots", "is not a size"),
        (f"{QUICK} -memory 70", "neither a share nor a size"),
        (f"{QUICK} -conv cudnn", "needs a GPU"),
        (f"{QUICK} -precision fp16", "needs a GPU"),
        (f"{QUICK} -gpu first", "is not a device"),
        (f"{QUICK} -format xml", "no xml format"),
        (f"{QUICK} -output nowhere/a.json", "its folder does not exist"),
        (f"{QUICK} -output .", "is a folder"),
        (f"{QUICK} -format csv -output small.prototxt", "already in use"),
        (f"{QUICK} -plot a.pdf", "must end in .png or .svg"),
        ("compare", "Give either -model"),
        ("compare -model lenet -conv dft", "only one rival"),
        ("compare gone.json also.json", "gone.json: No such file"),
        ("sweep -model lenet -over depth=1", "is not a sweep"),
        ("sweep -model lenet -over batch=0,1", "-batch must be"),
        ("explain -model lenet -layer conv3", "no layer named conv3. Did you mean conv"),
        ("explain -input 1,3,4,4 -kernel 5 -filters 2", "^error: the 5×5 kernel is larger"),
        ("explain -input 1,3,4,4", "all of -input, -kernel and -filters"),
        ("models alexnet", "No bundled net"),
    ],
)
def test_bad_input_is_refused_before_any_run(cli, small, monkeypatch, line, message):
    monkeypatch.setattr("layertime.measure.setup.allocate", None)
    done = cli(line)
    assert (done.status, done.out) == (2, "") and re.search(message, done.err)


def test_a_missing_extra_is_named_before_the_run(cli, small, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    done = cli(f"{QUICK} -format html")
    assert (done.status, done.out) == (1, "") and '".[report]"' in done.err


@pytest.mark.parametrize(
    ("factor", "noise", "status"), [(1.5, 0.01, 1), (1.05, 0.001, 2), (0.5, 0.01, 0), (2, 0.8, 2)]
)
def test_fail_if_slower(cli, tmp_path, factor, noise, status):
    for name, mean in (("old", 10), ("new", 10 * factor)):
        layertime.save_result(
            result_of({"a": [mean * (1 - noise), mean, mean * (1 + noise)]}), tmp_path / name
        )
    assert cli("compare old new -fail-if-slower 10").status == status


def test_fail_if_slower_does_not_pass_what_it_cannot_judge(cli, tmp_path):
    for name, backward, gradients in (("old", 2, "all"), ("new", 1, "parameters")):
        run = result_of({"a": [1.0] * 3}, backward=backward, gradients=gradients)
        layertime.save_result(run, tmp_path / name)
    done = cli("compare old new -fail-if-slower 10")
    assert done.status == 2 and "backward differs" in done.err


@pytest.mark.parametrize("over", ["threads=1,2", "width=0.5,2"])
def test_sweeps_change_what_they_name(cli, small, over):
    runs = cli(f"sweep -model small.prototxt -over {over} -iterations 1 -format json").json["runs"]
    seen = [
        run["machine"]["threads"] if "threads" in over else run["layers"][1]["shape"][1] / 8
        for run in runs
    ]
    assert seen == json.loads(f"[{over.split('=')[1]}]")


def test_explain_teaches_a_convolution_in_its_own_numbers(cli):
    text = cli("explain -input 2,96,27,27 -kernel 5 -filters 256 -pad 2 -group 2 -iterations 3").out
    for row in (
        "forward +128 +729 +1,200 +4",
        "weight gradient +128 +1,200 +729 +4",
        "data gradient +1,200 +729 +128 +4",
    ):
        assert re.search(row, text)
    assert "448 M MACs, or 896 M FLOPs" in text and "inflates the input 25.0×" in text
    assert re.search(r"(?s)\nwinograd .*\ndft ", text)
    assert len(text.splitlines()) <= 45


@pytest.mark.parametrize("name", ["in", "conv1", "relu1", "pool1", "norm1", "fc3", "drop3", "prob"])
def test_explain_takes_any_layer(cli, small, name):
    report = cli(f"explain -model small.prototxt -layer {name} -iterations 2 -format json").json
    assert {run["layers"][-1]["name"] for run in report["runs"]} == {name}


def test_explain_a_whole_net(cli):
    text = " ".join(cli("explain -model lenet -iterations 1").out.split())
    assert "InnerProduct has 94% of the parameters but 18% of the FLOPs" in text
    assert (
        "each of its weights once for an image, and each of Convolution's 576 or 64 times" in text
    )


def test_models_and_device_query(cli):
    assert [net["name"] for net in cli("models -format json").json["models"]] == list(
        bundled_nets()
    )
    assert cli("models lenet").out == (ROOT / "prototxt" / "lenet.prototxt").read_text()
    found = cli("device_query -threads 1 -format json").json
    assert found["machine"]["threads"] == 1 and min(found["ceilings"].values()) > 0


def test_help_and_version(cli):
    assert cli("--version").out == f"layertime {layertime.__version__}\n"
    for name in COMMANDS:
        assert (
            name in cli("--help").out
            and f"Examples:\n    layertime {name}" in cli(f"{name} -help").out
        )


def test_a_cpu_run_on_an_ascii_terminal_imports_neither_cupy_nor_tqdm(write):
    path = write(inputs(x=(1, 1, 4, 4)) + conv("x", "卷积"))
    script = (
        "import sys, layertime.backends.cpu.ceilings as ceilings\n"
        f"vars(ceilings).update({QUICK_CEILINGS})\n"
        "from layertime.cli.main import run\n"
        "assert not run(sys.argv[1:]) and not {'cupy', 'tqdm'} & set(sys.modules)"
    )
    command = [sys.executable, "-c", script, "time", "-model", path, "-iterations", "1"]
    done = subprocess.run(
        command, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "ascii"}, cwd=ROOT
    )
    assert done.returncode == 0, done.stderr
    assert b"\\u5377\\u79ef  Convolution  1x4x4x4" in done.stdout


@pytest.mark.parametrize(("written", "gpu"), [("all", 0), ("1,2", 1)])
def test_of_several_gpus_the_first_is_used_with_a_note(written, gpu):
    line = read_line(COMMANDS["time"], ["-gpu", written])
    assert line.request["gpu"] == gpu and len(line.remarks) == 1
    assert read_line(COMMANDS["time"], ["-gpu", str(gpu)]).remarks == []


def test_an_empty_value_is_as_no_flag():
    words = ["-model=", "-gpu=", "-phase=", "-precision=", "-layout=", "-launch=", "-conv="]
    assert read_line(COMMANDS["time"], words).request.given == {}


def test_the_help_does_not_wait_for_numpy():
    script = (
        "import sys, layertime.cli.main as m; m.run(['--help']); sys.exit('numpy' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == 0
