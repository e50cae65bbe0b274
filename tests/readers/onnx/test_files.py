"""ONNX files as users have them, and files that are something else."""

import io
import os
import pickle
import random
import subprocess
import sys
import threading
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto

import layertime
from tests.helpers import assert_close
from tests.readers.onnx.graphs import Graph, agreeing_net, random_feeds, small_cnn, types_of

EXTERNAL = {"save_as_external_data": True, "location": "w.data", "size_threshold": 0}
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"


def refusal(cli, path="model.onnx", flags=""):
    done = cli(f"inspect {flags} -model", path)
    assert done.status == 2 and not done.out
    return done.err


def test_a_model_is_known_by_its_content_even_in_a_pipe(write):
    content = small_cnn().model().SerializeToString()
    assert layertime.Net(write(content, "net.prototxt")).outputs == ["y"]
    os.mkfifo("pipe")
    threading.Thread(target=Path("pipe").write_bytes, args=[content]).start()
    assert layertime.Net("pipe").outputs == ["y"]


def test_external_weights_are_used_and_protected_and_may_be_absent(cli, tmp_path):
    (tmp_path / "models").mkdir()
    path = small_cnn().save(path="models/m.onnx", **EXTERNAL)
    agreeing_net(path)
    assert "would be lost" in refusal(cli, path, "-output models/w.data")
    os.remove("models/w.data")
    result = cli("time -iterations 1 -format json -model", path).json
    assert any("w.data, not found, so synthetic" in note for note in result["notes"])
    assert not any("finite" in warning for warning in result["warnings"])


@pytest.mark.parametrize("location", ["../w.data", "ABSOLUTE", "link", "deep/../../w.data"])
def test_external_data_is_read_only_from_the_models_folder(location, cli, tmp_path):
    model = onnx.load(small_cnn().save(**EXTERNAL), load_external_data=False)
    (tmp_path / "inner" / "deep").mkdir(parents=True)
    (tmp_path / "inner" / "link").symlink_to(tmp_path / "w.data")
    for tensor in model.graph.initializer:
        tensor.external_data[0].value = location.replace("ABSOLUTE", str(tmp_path / "w.data"))
    Path("inner/m.onnx").write_bytes(model.SerializeToString())
    assert "not a file inside the model's folder" in refusal(cli, "inner/m.onnx")


@pytest.mark.parametrize(("content", "cause"), [(b"1234", "has 4 bytes"), (LFS, "Git LFS pointer")])
def test_a_damaged_data_file(content, cause, cli):
    small_cnn().save(**EXTERNAL)
    Path("w.data").write_bytes(content)
    assert cause in refusal(cli)


@pytest.mark.parametrize("element", [TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE])
def test_other_precisions_are_converted(element):
    single = agreeing_net(small_cnn().save())
    other = layertime.Net(small_cnn(element=element, opset=22).save(), layertime.TEST)
    got = other.forward(**random_feeds(single))["y"]
    assert got.dtype == np.float32 and types_of(other) == types_of(single)
    for blobs in single.params.values():
        for blob in blobs:
            blob.data[...] = blob.data.astype(onnx.helper.tensor_dtype_to_np_dtype(element))
    assert_close(got, single.forward()["y"])


def test_an_export_without_parameters_gets_synthetic_ones(cli):
    g = Graph(x=(1, 3, 4, 4), w=(5, 3, 1, 1), b=(5, 1, 1))
    done = cli("inspect -format json -model", g.save(g.Add(g.Conv("x", "w"), "b")))
    assert done.json["parameters"] == 20 and "lists weights as inputs (w and b)" in done.err


def test_an_absent_data_file_that_holds_sizes_too_is_named(cli):
    g = Graph(x=(1, 3, 4, 4))
    g.Reshape("x", [1, 48])
    g.save(save_as_external_data=True, location="all.data", size_threshold=0)
    os.remove("all.data")
    done = cli("inspect -model model.onnx")
    assert done.status == 2 and "Put all.data beside the model" in done.err


def test_a_product_of_two_inputs_keeps_both_and_the_stored_weights():
    g = Graph(query=(2, 5), keys=(3, 5))
    g.Gemm(g.Gemm("query", g.weights(5, 5)), "keys", transB=1)
    assert agreeing_net(g.save()).inputs == ["query", "keys"]


def zipped(name):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr(name, '{"keras_version": 3}' if "json" in name else "")
    return file.getvalue()


class Trap:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


@pytest.mark.parametrize(
    ("name", "content", "advice"),
    [
        ("m.pt", zipped("m/data.pkl"), "torch.onnx.export("),
        ("m.bin", pickle.dumps(Trap()), "torch.onnx.export("),
        ("m.pth", b"anything", "layertime.from_torch("),
        ("m.h5", b"\x89HDF\r\n\x1a\n", "load_model('m.h5').export("),
        ("m.zip", zipped("metadata.json"), "load_model('m.zip').export("),
        ("m.tflite", b"\x1c\0\0\0TFL3", "tf2onnx.convert --tflite m.tflite"),
        ("m.onnx", LFS, "git lfs pull"),
        ("m.onnx", b"", "this is empty"),
        ("m.onnx", b"<!DOCTYPE html>", "a web page"),
        ("m.onnx", small_cnn().model().SerializeToString()[:300], "cut short"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_files_get_their_cause_and_a_way_on(name, content, advice, cli, write):
    write(content, name)
    assert advice in refusal(cli, name) and not os.path.exists("unpickled")


def test_a_prototxt_may_end_in_pt(small, write):
    assert layertime.Net(write(small.read_text(), "train.pt")).outputs == ["prob"]


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda g: g.Relu("nowhere"), "reads nowhere, which nothing makes"),
        (lambda g: g.Relu(g.Add("x", "z"), out="z"), "contains a cycle"),
        (lambda g: g.Relu("x", out="x"), "writes x, which already has a value"),
        (lambda g: g.Conv("x", g.weights(2, 5, 1, 1)), "its weights take 5 channels, not 3"),
        (lambda g: g.Add("x", g.weights(7)), "Its inputs are 1×3×4×4 and 7"),
        (lambda g: g.Shape("x"), "nothing to time"),
        (lambda g: g.Add("x", g.ReduceSum(g.ConstantOfShape([2**20, 2**20]))), "too large to fold"),
        (lambda g: g.Add("x", g.ReduceSum(g.Range(0.0, 1e12, 1.0))), "limit for one such node is"),
    ],
)
def test_an_invalid_graph(build, cause, cli):
    g = Graph(x=(1, 3, 4, 4))
    assert cause in refusal(cli, g.save(build(g)))


def test_a_damaged_file_is_read_or_refused_but_never_crashes(cli):
    content, dice = small_cnn().model().SerializeToString(), random.Random(0)
    statuses = set()
    for _ in range(300):
        damaged = bytearray(content)
        damaged[dice.randrange(len(content))] = dice.randrange(256)
        Path("model.onnx").write_bytes(damaged)
        statuses.add(cli("inspect -model model.onnx").status)
    assert statuses == {0, 2}


def with_unsupported_nodes():
    g = Graph(x=(1, 3, 4, 4))
    y = g.Fancy(g.Conv("x", g.weights(4, 3, 1, 1), name="first"), domain="my.ops", name="fancy")
    y = g.Conv(g.Hardmax(y, name="hard"), g.weights(2, 4, 1, 1), name="second")
    best = g.CumSum(y, g.store(np.int64(1)), name="best")
    found = g.NonZero(g.Relu(best, name="third"), name="find")
    return g.save(g.Relu(g.Cast(found, to=1), name="lost"))


def test_unsupported_operators_are_listed_together(cli):
    lines = refusal(cli, with_unsupported_nodes()).splitlines()
    assert [line.partition("unsupported: ")[2] for line in lines[:-1]] == [
        "Fancy from the domain my.ops, in fancy.",
        "Hardmax, in hard.",
        "CumSum, in best.",
        "NonZero, in find.",
    ]
    assert "-skip-unsupported" in lines[-1]


@pytest.mark.parametrize("batch", [1, 3])
def test_skipping_them_times_all_that_has_a_shape(batch, cli):
    line = f"time -phase TRAIN -iterations 1 -skip-unsupported -batch {batch} -format json -model"
    result = cli(line, with_unsupported_nodes()).json
    timed = {layer["name"]: layer for layer in result["layers"] if layer["type"] != "Input"}
    assert {name: layer["shape"][0] for name, layer in timed.items()} == dict.fromkeys(
        ["first", "second", "third"], batch
    )
    assert timed["first"]["backward"] and {"fancy", "best", "lost"} < set(result["net"]["skipped"])


def test_shape_says_what_an_unknown_node_gives(cli):
    g = Graph(x=(1, 3, 4, 4))
    g.save(g.Conv(g.Widen("x", domain="my.ops", out="wide"), g.weights(2, 6, 1, 1)))
    assert "-shape wide=N,C,H,W" in refusal(cli, flags="-skip-unsupported")
    line = "inspect -model model.onnx -skip-unsupported -shape wide=1,6,2,2 -format json"
    assert cli(line).json["forward_macs"] == 2 * 6 * 4


def test_only_onnx_files_need_the_extra():
    small_cnn().save()
    script = "import sys; sys.modules['onnx'] = None; from layertime.cli.main import main; main()"
    ran = {
        model: subprocess.run(
            [sys.executable, "-c", script, "inspect", "-model", model],
            capture_output=True,
            text=True,
        )
        for model in ("lenet", "model.onnx")
    }
    assert [done.returncode for done in ran.values()] == [0, 1]
    assert "needs the onnx extra" in ran["model.onnx"].stderr


def test_a_result_names_a_model_and_its_absent_data_without_folders(cli, tmp_path):
    folder = tmp_path / "private"
    (folder / "secret").mkdir(parents=True)
    path = small_cnn(("N", 3, 8, 8)).save(
        path=folder / "model.onnx",
        save_as_external_data=True,
        location="secret/weights.bin",
        size_threshold=0,
    )
    (folder / "secret" / "weights.bin").unlink()
    done = cli("inspect -format json -model", path)
    assert "private" not in done.out and "secret" not in done.out
    assert any(
        n.startswith("model.onnx: its weights are in weights.bin") for n in done.json["notes"]
    )


def test_functions_are_inlined_and_nodes_may_come_in_any_order():
    inner = Graph()
    inner.Add(inner.Tanh("a"), "b", out="c")
    g = Graph(x=(1, 3, 4, 4))
    y = g.Block(g.Conv("x", g.weights(3, 3, 1, 1)), "x", domain="local")
    model = g.model(g.Relu(g.Block(y, "x", domain="local")))
    opsets = model.opset_import[:1]
    model.functions.append(
        onnx.helper.make_function("local", "Block", ["a", "b"], ["c"], inner.nodes, opsets)
    )
    model.graph.node.reverse()
    onnx.save(model, "model.onnx", **EXTERNAL)
    assert types_of(agreeing_net("model.onnx")) == "Convolution TanH Eltwise TanH Eltwise ReLU"
    os.remove("w.data")
    assert len(layertime.Net("model.onnx").params) == 1
