"""Reports name files without their folders, but for those that tell two files apart."""

import pytest

import layertime
from layertime.errors.places import shown_name
from tests.helpers import DATA, conv, inputs, result_of

NET = inputs(x=(2, 3, 4, 4)) + conv("x", "y", "num_output: 3 kernel_size: 1")
PLUGIN = """import layertime
def forward(x, w, conv):
    {}
layertime.register_engine("mine", forward)
"""


@pytest.mark.parametrize(
    ("paths", "names"),
    [
        ("/p/a /q/b", "a b"),
        ("/p/old/a /p/new/a /p/new/b", "old/a new/a b"),
        ("/p/old/out/a /p/new/out/a", "old/a new/a"),
        ("/p/q/old/a /r/new/a", "old/a new/a"),
        ("/p/a /p/old/a", "a old/a"),
        ("a ../elsewhere/a", "a elsewhere/a"),
        ("p/a ./p/a", "a a"),
        ("/p/cpu/old/a /p/cpu/new/a /p/gpu/old/a", "cpu/old/a new/a gpu/a"),
    ],
)
def test_a_folder_is_shown_only_to_tell_files_apart(paths, names):
    assert [shown_name(path, among=paths.split()) for path in paths.split()] == names.split()


@pytest.mark.parametrize("command", ["compare", "report"])
def test_saved_results_and_logs(cli, write, tmp_path, command):
    nameless = (DATA / "caffe-lenet.log").read_text().replace('name: "LeNet"', "")
    files = [write(nameless, "unreleased/time.log")]
    for version in ("old", "new"):
        files.append(write("", f"unreleased/{version}/run.json"))
        layertime.save_result(result_of({"a": [1, 2, 3]}), files[-1])
    done = cli(f"{command} -format json", *files)
    assert done.json["labels"] == ["time.log", "old/run.json", "new/run.json"]
    assert "unreleased" not in done.out


def test_models(write):
    files = [write(NET, f"unreleased/{version}/net.prototxt") for version in ("old", "new")]
    labels = layertime.compare(*files, iterations=1).labels
    assert labels == ["old/net.prototxt", "new/net.prototxt"]


@pytest.mark.parametrize(
    ("command", "fault"),
    [
        ("compare -conv im2col,mine", "return -x"),
        ("sweep -over batch=2 -conv mine", "raise MemoryError"),
        ("explain -layer y", "open(__file__ + '.table')"),
    ],
)
def test_plugins(cli, write, plugins, command, fault):
    write(NET)
    plugin = write(PLUGIN.format(fault), "unreleased/mine.py")
    report = cli(f"{command} -model net.prototxt -iterations 1 -format json -plugin", plugin).out
    assert "mine.py:" in report and "unreleased" not in report
