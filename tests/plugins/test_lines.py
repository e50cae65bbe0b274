"""A fault points to the innermost line of the user's own code."""

import json
import os
import sys

import pytest

from tests.helpers import ROOT, conv, inputs

NET = inputs(x=(2, 3, 4, 4)) + conv("x", "y", "num_output: 3 kernel_size: 1")
PLUGIN = """import layertime
from {} import convolve

def forward(x, w, conv):
    return convolve(x, w)

layertime.register_engine("mine", forward)
"""
HELPER = """import dataclasses, fractions
import numpy as np
import layertime
{at_import}
def convolve(x, w):
    {at_call}
    return x
"""
RUN = "time -model net.prototxt -conv mine -iterations 1"


@pytest.fixture(autouse=True)
def _net_and_imports(write):
    write(NET)
    yield
    for name in ("my_helper", "course", "course.engine", "course.sums"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    "line",
    [
        "np.pad(x, -1)",
        "np.random.default_rng(-1)",
        "fractions.Fraction(1, 0)",
        "layertime.stage(5).__enter__()",
        "dataclasses.make_dataclass('A', ['a'], frozen=True)(1).a = 2",
        "x *= 2",
    ],
)
def test_in_a_helper_that_is_called(cli, write, line):
    write(PLUGIN.format("my_helper"), "mine.py")
    write(HELPER.format(at_import="", at_call=line), "my_helper.py")
    said = cli(f"{RUN} -plugin mine.py").err
    assert "my_helper.py:6: layer y: the forward" in said and f"The line is `{line}`" in said


def test_the_line_is_the_one_that_changes_the_input_that_is_named(cli, write):
    write(PLUGIN.format("my_helper"), "mine.py")
    write(HELPER.format(at_import="", at_call="w += 1\n    x += 1"), "my_helper.py")
    said = cli(f"{RUN} -plugin mine.py").err
    assert "changed its input x" in said and "The line is `x += 1`" in said


@pytest.mark.parametrize("line", ["np.pad(1, -1)", "import nonesuch", "a = = 1", "  a = 1"])
def test_in_a_helper_that_is_imported(cli, write, line):
    write(PLUGIN.format("my_helper"), "mine.py")
    write(HELPER.format(at_import=line, at_call=""), "my_helper.py")
    said = cli(f"{RUN} -plugin mine.py").err
    assert "my_helper.py:4: " in said and f"The line is `{line.strip()}`" in said


@pytest.mark.parametrize(
    ("is_plugin", "at_import", "place"),
    [(True, "", "sums.py:6"), (True, "1 / 0", "sums.py:4"), (False, "", "mine.py:5")],
)
def test_an_installed_package_counts_only_if_it_is_a_plug_in(
    cli, write, tmp_path, is_plugin, at_import, place
):
    source = PLUGIN.format("course.sums")
    write(
        HELPER.format(at_import=at_import, at_call="np.pad(x, -1)"), "site-packages/course/sums.py"
    )
    sys.path.append(str(tmp_path / "site-packages"))
    if is_plugin:
        write(source, "site-packages/course/engine.py")
        about = "site-packages/course-1.dist-info"
        write("Metadata-Version: 2.1\nName: course\nVersion: 1\n", f"{about}/METADATA")
        write("[layertime.plugins]\nmine = course.engine\n", f"{about}/entry_points.txt")
        assert f"{place}: " in cli(RUN).err
    else:
        write(source, "mine.py")
        assert f"{place}: " in cli(f"{RUN} -plugin mine.py").err


def test_in_a_notebook_whose_cells_are_run_again(tmp_path, monkeypatch):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    pytest.importorskip("ipykernel")
    kernel = {"argv": [sys.executable, "-m", "ipykernel", "-f", "{connection_file}"]}
    (tmp_path / "kernels" / "ours").mkdir(parents=True)
    (tmp_path / "kernels" / "ours" / "kernel.json").write_text(json.dumps(kernel))
    for name in ("JUPYTER_PATH", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    register = "def forward(x, w, conv):\n    return helper(x, w)\nregister('mine', forward)"
    make = "net = layertime.Net('net.prototxt', conv='mine')"
    sources = [
        "import numpy as np, layertime\nregister = layertime.register_engine",
        "def helper(x, w):\n    return np.pad(x, -1)",
        register,
        make,
        "def helper(x, w):\n    return x",
        register,
        make,
        "register('mine', lambda x, w, conv: np.einsum('nchw,fcij->nfhw', x, w))",
        make,
    ]
    book = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(each) for each in sources])
    client = nbclient.NotebookClient(book, kernel_name="ours", allow_errors=True, timeout=120)
    client.execute(cwd=str(tmp_path))
    [raised], [warned], of_the_right_one = (
        [out for out in book.cells[index].outputs if out.output_type != "display_data"]  # a bar
        for index in (3, 6, 8)
    )
    assert raised.traceback == [
        f"cell In[4], line 1: {make}",
        "cell In[3], line 2: return helper(x, w)",
        "cell In[2], line 2: return np.pad(x, -1)",
        f"RunError: {raised.evalue}",
    ]
    assert raised.evalue.startswith("cell In[2], line 2: layer y: the forward of engine mine")
    assert raised.evalue.endswith("The line is `return np.pad(x, -1)`")
    assert "The engine mine (cell In[6], line 1) is wrong in y" in warned.text
    assert of_the_right_one == []
