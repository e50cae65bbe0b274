import json
import re
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import layertime
from layertime.reports import kinds
from layertime.saved.files import load_record
from layertime.saved.json_form import to_json
from tests.helpers import DATA, result_of

SAVED = (DATA / "result-v1.json").read_text()
LOG = (DATA / "caffe-lenet.log").read_text()


def assert_holds(whole, part):
    """Everything in `part` is in `whole`, which later versions may have added to."""
    if isinstance(part, dict):
        if part.get("verdict") == "same" and not 0.95 <= part["low"] <= part["high"] <= 1.05:
            part = part | {"verdict": "unknown"}  # derived, and too wide an interval for "same"
        if part.get("low"):  # derived too, and now by a rule that is safe against stalls
            assert whole["low"] <= part["speedup"] <= whole["high"]
            part = {key: part[key] for key in part.keys() - {"low", "high"}}
        for key, value in part.items():
            assert_holds(whole[key], value)
    elif isinstance(part, list):
        for pair in zip(whole, part, strict=True):
            assert_holds(*pair)
    else:
        assert whole == pytest.approx(part)


@pytest.mark.parametrize("path", sorted(DATA.glob("*-v1.json")), ids=lambda path: path.name)
def test_version_1_files_open_whole(cli, path):
    assert_holds(to_json(load_record(str(path))), json.loads(path.read_text()))
    assert cli("report", path).status == 0


def changed(**values):
    return json.dumps(json.loads(SAVED) | values)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (SAVED[:900], r"run.json:\d+:\d+: this JSON is truncated"),
        (SAVED.replace(":", "=", 1), "is damaged"),
        ("", "is empty"),
        ('{"benchmarks": []}', "not a layertime result"),
        (b"\x89PNG\r\n\x1a\n\x00\x00", "neither a layertime result nor a Caffe log"),
        (changed(version=2), "version 2, newer than this layertime reads"),
        (changed(version="1"), 'not "1"'),
        (changed(layers=None), "layers is missing"),
        (changed(net={"name": "n", "batch": "many"}), "net.batch should be a whole number"),
        (changed(totals={"forward_samples_ms": [float("nan")]}), "it holds NaN"),
        (changed(totals={"forward_samples_ms": []}), "samples missing"),
        ('{"a":' * 100_000, "is damaged"),
        (LOG[: LOG.index("Average Forward pass")], "no complete table of times"),
        (LOG[LOG.index("*** Benchmark begins") :], "Pass -batch"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_bad_files_name_their_fault(cli, write, content, message):
    done = cli("report", write(content, "run.json"))
    assert done.status == 2 and re.search(message, done.err)


@given(st.sampled_from(["result", "comparison", "sweep"]), st.randoms(use_true_random=False))
@settings(max_examples=300)
def test_a_mutated_file_renders_or_is_refused(tmp_path, kind, random):
    node = content = json.loads((DATA / f"{kind}-v1.json").read_text())
    while True:
        key = random.choice(list(node) if isinstance(node, dict) else range(len(node)))
        if not (isinstance(node[key], dict | list) and node[key] and random.random() < 0.85):
            break
        node = node[key]
    node[key] = random.choice([None, 0, -1, 1e300, "text", [], {}, [0], True])
    (tmp_path / "f.json").write_text(json.dumps(content))
    try:
        record = load_record(str(tmp_path / "f.json"))
    except layertime.InputError as error:
        assert "f.json" in str(error)
    else:
        assert all(
            kinds.render(record, name) for name in ("table", "markdown", "csv", "json", "trace")
        )


def test_a_real_caffe_log():
    result = layertime.load_result(DATA / "caffe-lenet.log")
    assert (result.net.name, result.net.batch, result.settings.iterations) == ("LeNet", 64, 5)
    assert result.settings.gradients == "parameters"
    conv2 = result.layers[3]
    assert (conv2.name, conv2.type, conv2.shape) == ("conv2", "Convolution", [64, 50, 8, 8])
    assert f"conv2\tbackward: {conv2.backward.mean_ms:g} ms." in LOG
    assert f"Average Forward pass: {1e3 * result.forward_s / 5:g} ms." in LOG


@pytest.mark.parametrize(
    "content",
    [
        LOG.replace("\n", "\r\n"),
        LOG.replace("\n", "\n[job 7] GPU temperature: 60\n"),
        LOG.replace("\t", "    ").encode("utf-16"),
        b"\xff\xc0 start\n" + LOG.encode(),
    ],
    ids=["crlf", "other lines", "utf-16 without tabs", "stray bytes"],
)
def test_untidy_logs_read_like_clean_ones(write, content):
    assert layertime.load_result(write(content)) == layertime.load_result(DATA / "caffe-lenet.log")


def test_a_log_with_a_loss_has_all_gradients(write):
    text = LOG.replace("Creating Layer prob\n", "Creating Layer prob\n    with loss weight 1\n")
    assert layertime.load_result(write(text)).settings.gradients == "all"


@pytest.mark.parametrize("mode", ["caffe", "full"])
def test_a_real_log_compares_with_the_same_work_only(cli, mode):
    assert (
        cli(f"time -model lenet -batch 8 -iterations 3 -backward {mode} -output ours.json").status
        == 0
    )
    report = cli("compare -format json", DATA / "caffe-lenet.log", "ours.json").json
    [comparison], rates = report["comparisons"], [run["totals"] for run in report["runs"]]
    forward = rates[1]["forward_images_per_s"] / rates[0]["forward_images_per_s"]
    assert comparison["forward"]["speedup"] == pytest.approx(forward)
    both = pytest.approx(rates[1]["images_per_s"] / rates[0]["images_per_s"], rel=0.01)
    assert comparison["speedup"] == (both if mode == "caffe" else None)


@pytest.mark.parametrize("mode", ["full", "caffe", "none"])
def test_our_own_log_reads_back(cli, small, mode):
    cli(f"time -model small.prototxt -iterations 3 -backward {mode} -output run.json")
    cli("report run.json -output run.log")
    [comparison] = cli("compare run.json run.log -format json").json["comparisons"]
    assert comparison["speedup"] == pytest.approx(1, rel=1e-4)
    assert comparison["other_work"] is None and comparison["differences"] == []


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def full_disk(self, content):
        self.touch()
        raise OSError(28, "No space left on device")

    (tmp_path / "run.json").write_text("\n")
    monkeypatch.setattr("pathlib.Path.write_bytes", full_disk)
    with pytest.raises(layertime.RunError, match="No space left"):
        layertime.save_result(result_of({"a": [1.0]}), tmp_path / "run.json")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["\n"]


@pytest.mark.parametrize("name", ["result-v1.json", "caffe-lenet.log"])
def test_a_small_file_is_read_in_little_memory(name):
    tracemalloc.start()
    try:
        load_record(str(DATA / name))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 2**25


@pytest.mark.parametrize("pad", range(3))
def test_a_long_report_is_replaced_wherever_its_head_ends(write, pad):
    table = kinds.render(result_of({"a": [1.0]}), "table")
    file = write("x" * pad + table + "█▏–" * 2**14, "run1")
    layertime.save_result(result_of({"b": [1.0]}), file)
    assert layertime.load_result(file).layers[0].name == "b"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32", "gbk"])
def test_a_result_may_be_saved_again_in_another_encoding(write, encoding):
    result = layertime.load_result(
        write(changed(label="X").replace('"X"', '"卷积"').encode(encoding))
    )
    assert result.label == "卷积"


def test_an_earlier_release_s_result_loses_its_folders_and_nothing_else(write):
    content = json.loads((DATA / "comparison-v1.json").read_text())
    content["labels"] = ["/home/ann lee/a/m.onnx", "/home/ann lee/b/m.onnx"]
    remarks = {
        "my secret/d.net:2:9: unknown field x.": "d.net:2:9: unknown field x.",
        "/home/ann lee/a/m.onnx: it has no weights.": "a/m.onnx: it has no weights.",
        r"/conv/Conv is not in C:\ann\w.caffemodel.": "/conv/Conv is not in w.caffemodel.",
        "See ../secret/w.caffemodel for images/s.": "See w.caffemodel for images/s.",
        "inception/3x3 is slow.": "inception/3x3 is slow.",
    }
    content["runs"][0]["notes"] = list(remarks)
    race = load_record(str(write(json.dumps(content), "old.json")))
    assert race.labels == ["a/m.onnx", "b/m.onnx"] and race.runs[0].notes == [*remarks.values()]
