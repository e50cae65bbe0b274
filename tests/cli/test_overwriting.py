"""An output replaces an earlier report, and never a model, weights or source code."""

import io

import numpy as np
import pytest
from matplotlib.figure import Figure

import layertime
from layertime.options.table import FORMATS
from layertime.saved.overwriting import check_replaceable
from tests.helpers import DATA, SMALL_CAFFENET, result_of
from tests.readers.onnx.graphs import small_cnn

ONNX = small_cnn().model().SerializeToString()
WEIGHTS = np.linspace(0, 1, 50, dtype=np.float32).tobytes()


def drawing(kind, inches, **options):
    out = io.BytesIO()
    Figure((inches, 1)).savefig(out, format=kind, **options)
    return out.getvalue()


NOT_PROTOTXTS = {
    "caffe.log": (DATA / "caffe-lenet.log").read_bytes(),
    "README.md": "# Mine\n\n- **device**: a phone\n\n| layer | type |\n",
    "train.txt": "cat.jpg 0\n",
    "weights.csv": "layer,type,row,column,value\nfc,dense,0,0,0.5\n",
    "weights.json": "[[0.5, 0.25]]",
    "package.json": '{\n "name": "mine"\n}\n',
    "profile.json": '{"traceEvents": [{"ph": "X"}]}',
    "index.html": "<!DOCTYPE html>\n<p>Mine</p>\n",
    "loss.png": drawing("png", 10),
    "loss.svg": drawing("svg", 10),
    "model.onnx": ONNX,
    "model.json": ONNX,
    "model.caffemodel": WEIGHTS,
    "model.onnx.data": WEIGHTS,
    "weights": WEIGHTS,
    "weights.png": WEIGHTS,
    "weights.dat": "1,2,3,4,5,6\n",
    "pointer.onnx": "version https://git-lfs.github.com/spec/v1\n",
    "keras.json": '{"class_name": "Sequential"}',
    "yolo.cfg": "[net]\nbatch=1\n",
    "helper.py": "NAME = 'mine'\n",
    "kernel.cu": "__global__ void f() {}\n",
    "Makefile": "all:\n\ttrue\n",
    "script.txt": "#!/bin/sh\n",
    "lesson.ipynb": '{\n "cells": []\n}\n',
}
PROTOTXTS = {
    "old.prototxt": SMALL_CAFFENET,
    "unfinished.prototxt": "lay",
    "net.txt": f"# A net\n\n{SMALL_CAFFENET}",
    "wide.txt": SMALL_CAFFENET.encode("utf-16"),
    "solver.txt": 'base_lr: 0.1\nnet: "old.prototxt"\n',
}
KEPT = NOT_PROTOTXTS | PROTOTXTS


@pytest.mark.parametrize("name", KEPT)
def test_what_is_no_report_is_kept(cli, saved, write, name):
    file = write(KEPT[name], name)
    before = file.read_bytes()
    for line in ("report old.json -format csv -output", "models lenet -output"):
        assert cli(line, name).status == 2
    if name not in PROTOTXTS:
        assert cli("convert -model lenet -output", name).status == 2
    with pytest.raises(layertime.InputError, match="would be lost"):
        layertime.save_result(result_of({"a": [1, 2, 3]}), file)
    assert file.read_bytes() == before


@pytest.mark.parametrize("name", PROTOTXTS)
def test_convert_replaces_a_prototxt(cli, write, name):
    file = write(PROTOTXTS[name], name)
    assert cli("convert -model lenet -output", name).status == 0 and "LeNet" in file.read_text()


def test_an_unedited_copy_of_a_bundled_net_may_be_made_again(cli):
    assert [cli("models lenet -output mine.prototxt").status for _ in range(2)] == [0, 0]


@pytest.mark.parametrize("flag", ["-output link.txt", "-plot link.svg"])
def test_a_link_is_judged_by_its_file(cli, saved, write, tmp_path, flag):
    (tmp_path / flag.split()[1]).symlink_to(write("NAME = 'mine'\n", "helper.py"))
    done = cli(f"report old.json {flag}")
    assert done.status == 2 and "would be lost" in done.err


@pytest.mark.parametrize(
    ("line", "formats"),
    [
        (["report", DATA / "result-v1.json"], FORMATS),
        (["report", DATA / "caffe-lenet.log"], ["table", "markdown", "caffe"]),
        (["report", DATA / "comparison-v1.json"], FORMATS[:4]),
        (["report", DATA / "sweep-v1.json"], FORMATS[:4]),
        (["explain -input 1,1,3,3 -kernel 1 -filters 1 -iterations 1"], FORMATS[:4]),
        (["inspect -model lenet"], FORMATS[:4]),
        (["device_query"], FORMATS[:4]),
        (["inspect -fuse -model lenet"], FORMATS[:2]),
    ],
)
def test_a_report_is_known_under_any_name(cli, line, formats):
    for name in formats:
        assert cli(*line, "-format", name, "-output", "run.1").status == 0
        check_replaceable("run.1")


@pytest.mark.parametrize("name", ["a.png", "a.svg"])
def test_a_figure_is_marked_and_may_be_drawn_again(cli, saved, tmp_path, name):
    assert [cli("report old.json -plot", name).status for _ in range(2)] == [0, 0]
    assert b"layertime" in (tmp_path / name).read_bytes()[:1000]


def test_an_empty_file_and_the_unmarked_figures_of_earlier_releases_are_replaced(write):
    bare = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    for content in ("", drawing("png", 10, dpi=160), drawing("svg", 10, metadata=bare)):
        check_replaceable(str(write(content, "old")))
