"""What the Python API accepts, warns about and refuses."""

import inspect
import subprocess
import sys
import warnings

import numpy as np
import pytest

import layertime
from layertime import InputError
from tests.helpers import ROOT, dense, inputs, result_of

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
NET = inputs(x=(2, 3), z=(2, 3)) + dense("x", "y")


@pytest.fixture
def net(make_net):
    return make_net(NET)


def test_the_names_are_listed_before_numpy_is_loaded():
    script = """
import sys, layertime
assert set(layertime.__all__) <= set(dir(layertime)) and not hasattr(layertime, "Nett")
assert "numpy" not in sys.modules
from layertime import *
assert Net.__name__ == "Net" and TEST == 1
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT).returncode == 0


def test_net_shows_and_takes_only_its_documented_keywords():
    page = (ROOT / "docs" / "python.md").read_text(encoding="utf-8")
    listed = page.partition("The keywords are the flags")[2].partition(";")[0].split("`")[1::2]
    assert set(inspect.signature(layertime.Net).parameters) == {"model", "phase", *listed}
    with pytest.raises(TypeError, match="iterations"):
        layertime.Net("lenet", iterations=3)


@pytest.mark.parametrize("integer", [np.int64, np.uint8, np.array])
def test_numpy_numbers_give_a_result_that_saves(make_net, tmp_path, integer):
    net = make_net(
        NET,
        integer(1),
        batch=integer(200),
        shape={"x": [integer(2), integer(250)]},
        threads=integer(1),
        seed=integer(3),
        level=integer(0),
        memory=np.float32(0.5),
        skip_unsupported=np.False_,
    )
    result = layertime.time_net(
        net, integer(2), warmup=integer(0), epoch_size=integer(250), time_limit=np.float32(1)
    )
    layertime.save_result(result, tmp_path / "a.json")
    assert layertime.load_result(tmp_path / "a.json") == result
    assert (result.net.batch, result.settings.epoch_size, result.images) == (200, 250, 400)


@pytest.mark.parametrize(
    ("keyword", "value"),
    [
        *[("model", value) for value in (None, 3, ["lenet"], "a\0b")],
        *[("phase", value) for value in (None, 2, np.array([0, 1]))],
        *[("batch", value) for value in ("8", 8.0, True, [8])],
        *[("shape", value) for value in (None, 3, (1, 1, 28, 28), {"data": 3}, {1: [2]})],
        ("shape", {"data": (1, None, 28, 28)}),
        *[("stage", value) for value in (None, 3, [3])],
        *[("level", value) for value in ("1", 0.5)],
        *[("memory", value) for value in ([1], 1j)],
        ("gpu", True),
        ("conv", ["dft"]),
        ("precision", np.float32),
        ("backward", False),
        ("threads", "2"),
        ("workspace", [1]),
        ("skip_unsupported", "no"),
        ("seed", None),
    ],
    ids=repr,
)
def test_net_refuses_a_wrong_type(keyword, value):
    with pytest.raises(InputError, match=keyword):
        layertime.Net(**{"model": "lenet", keyword: value})


@pytest.mark.parametrize(
    ("keyword", "value"),
    [
        ("net", "lenet"),
        ("iterations", None),
        ("iterations", np.array([1, 2])),
        ("warmup", None),
        ("epoch_size", 1.5),
        ("time_limit", "1"),
        ("time_limit", None),
    ],
    ids=repr,
)
def test_time_net_refuses_a_wrong_type(net, keyword, value):
    with pytest.raises(InputError, match=f"{keyword}.* must be"):
        layertime.time_net(**{"net": net, keyword: value})


def test_saving_and_loading_refuse_wrong_types(tmp_path):
    result = result_of({"a": [1.0]})
    with pytest.raises(InputError, match=r"^result"):
        layertime.save_result(tmp_path / "a.json", result)
    with pytest.raises(InputError, match=r"path must be .* not None"):
        layertime.save_result(result, None)
    with pytest.raises(InputError, match=r"path must be .* not 0"):
        layertime.load_result(0)
    result.machine["mine"] = {1}
    with pytest.raises(InputError, match="JSON"):
        layertime.save_result(result, tmp_path / "a.json")


@pytest.mark.parametrize(
    ("name", "warned"),
    [("a.html", 1), ("a.CSV", 1), ("a.png", 1), ("a.trace.json", 1), ("a.json", 0), ("html", 0)],
)
def test_saving_under_another_formats_name_warns(tmp_path, name, warned):
    result = result_of({"a": [1.0]})
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        layertime.save_result(result, tmp_path / name)
    assert [warning.filename for warning in seen] == [__file__] * warned
    assert layertime.load_result(tmp_path / name) == result


@pytest.mark.parametrize("values", [1, np.float32(2), [1, 2, 3], np.array([[4], [5]])], ids=repr)
def test_broadcasting_works_and_warns(net, values):
    with pytest.warns(UserWarning, match=r"^x .*\(2, 3\).* broadcast") as seen:
        net.forward(x=values)
    assert seen[0].filename == __file__
    assert (net.blobs["x"].data == values).all()


@pytest.mark.parametrize(
    "values",
    [[[1] * 3] * 2, np.ones((2, 3), bool), np.ones((2, 3), object), np.ones((1, 2, 3))],
    ids=["list", "bool", "object", "extra axis"],
)
def test_a_whole_array_is_taken_quietly(net, values):
    net.forward(x=values)
    assert (net.blobs["x"].data == 1).all()


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (None, "real numbers, not None"),
        ([1, None, 3], "real numbers"),
        ("1.5", "real numbers, not '1.5'"),
        (np.ones((2, 3), complex), "not an array of complex128"),
        ({"x": 1}, "real numbers"),
        ([[1], [1, 2]], "do not make an array"),
        (np.ones((3, 2)), r"given have \(3, 2\)"),
        (np.ones((2, 2, 3)), r"given have \(2, 2, 3\)"),
    ],
    ids=str,
)
def test_bad_values_are_refused_and_nothing_is_copied(net, values, message):
    before = net.blobs["z"].data.copy()
    with pytest.raises(InputError, match=message):
        net.forward(z=np.ones((2, 3)), x=values)
    assert (net.blobs["z"].data == before).all()


def test_backward_checks_its_values_too(net):
    with pytest.raises(InputError, match="not None"):
        net.backward(y=None)
    with pytest.warns(UserWarning, match="broadcast"):
        net.backward(y=1)
