"""Trained Caffe weights."""

import struct

import numpy as np
import pytest

import layertime
from layertime.readers.caffemodel import with_caffemodels
from layertime.readers.loading import load_spec
from tests.helpers import DATA, assert_close, dense, inputs
from tests.readers.costs import peak_bytes

FOLDER = DATA / "weights"
NET, TODAY = FOLDER / "net.prototxt", FOLDER / "today.caffemodel"
TINY = inputs(x=(1, 3)) + dense("x", "a", 2) + dense("a", "b", 1)
QUICK = "-iterations 1 -format json"


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, content):
    return varint(number * 8 + 2) + varint(len(content)) + content


def blob(values, written=None):
    values = np.asarray(values, "<f4")
    return field(7, field(1, bytes(values.shape))) + (written or field(5, values.tobytes()))


def saved_layer(name, *blobs):
    return field(100, field(1, name.encode()) + b"".join(field(7, each) for each in blobs))


A = saved_layer("a", blob([[1, 2, 3], [4, 5, 6]]), blob([7, 8]))
B = saved_layer("b", blob([[1, -1]]), blob([0.5]))


@pytest.mark.parametrize("form", ["today", "v1", "v0"])
def test_weights_saved_by_caffe_reproduce_its_outputs(form):
    values = np.load(FOLDER / "values.npz")
    net = layertime.Net(NET, layertime.TEST, weights=FOLDER / f"{form}.caffemodel")
    assert_close(net.forward(x=values["x"])["y"], values["y"])


@pytest.mark.parametrize(
    "written",
    [
        field(8, struct.pack("<2d", 1, -1)),
        b"".join(b"\x2d" + struct.pack("<f", value) for value in (1, -1)),
        b"\x50\x02" + field(12, struct.pack("<2e", 1, -1)),
    ],
    ids=["doubles", "unpacked", "NVIDIA's halves"],
)
def test_other_ways_to_write_numbers(make_net, write, written):
    file = write(A + saved_layer("b", blob([[0, 0]], written), blob([0.5])), "w.caffemodel")
    assert make_net(TINY, weights=file).forward(x=[[1, 0, 0]])["b"].tolist() == [[8 - 12 + 0.5]]


def test_later_files_add_to_earlier_ones_and_other_layers_stay_synthetic(cli, make_net, write):
    write(TINY)
    a, b = write(A + saved_layer("gone", blob([1])), "a.caffemodel"), write(B, "b.caffemodel")
    assert make_net(TINY, weights=[a, b]).forward(x=[[0, 0, 0]])["b"].tolist() == [[-0.5]]
    assert make_net(TINY, weights=a).params["b"][0].data.all()
    one = cli(f"time -model net.prototxt -weights a.caffemodel {QUICK}").json
    assert "the weights of 1 layer are from a.caffemodel; synthetic in b." in one["notes"]
    both = cli(f"time -model net.prototxt -weights a.caffemodel,b.caffemodel {QUICK}").json
    assert "the weights of 2 layers are from a.caffemodel and b.caffemodel." in both["notes"]


UNUSABLE = {
    "no such file": None,
    "cut short": A[:-3],
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\n",
    "HDF5": b"\x89HDF\r\n\x1a\n",
    "holds no Caffe weights": b"",
    "not a whole .caffemodel": TINY.encode(),
    "do not fill its shape": saved_layer("a", blob([1, 2], field(5, bytes(4)))),
    "layer b: the file has 2×1 and 1, but the net needs 1×2 and 1": A
    + saved_layer("b", blob([[1], [2]]), blob([0])),
    "none of its layers with weights": saved_layer("gone", blob([1])),
    "the file has 1×2, but": saved_layer("b", blob([[1, 2]])),
}


@pytest.mark.parametrize("cause", UNUSABLE)
def test_unusable_weights_are_an_error(cause, cli, make_net, write):
    if UNUSABLE[cause] is not None:
        write(UNUSABLE[cause], "w.caffemodel")
    with pytest.raises(layertime.InputError, match=cause):
        make_net(TINY, weights="w.caffemodel")
    done = cli(f"time -model net.prototxt -weights w.caffemodel {QUICK}")
    assert done.status == 2 and cause in done.err and "w.caffemodel" in done.err


COMMANDS = ["time", "compare -conv im2col,dft", "sweep -over batch=1,2", "explain -layer a"]


@pytest.mark.parametrize("command", COMMANDS)
def test_no_command_runs_without_the_weights_that_it_was_given(command, cli, write):
    write(TINY)
    done = cli(f"{command} -model net.prototxt -weights absent -iterations 1")
    assert done.status == 2 and "absent: no such file" in done.err


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_times_with_them_and_counts_denormals(command, cli, write):
    write(TINY)
    write(saved_layer("a", blob([[1e-40, -1e-45, 0], [2e-38, 1, 1]]), blob([1e-39, 1])), "w")
    line = f"{command} -model net.prototxt -weights w -iterations 1"
    total = 8 if "explain" in command else 11
    assert f"3 of the {total} weights are denormal, in a." in cli(line).err
    assert "weights are denormal" not in cli(f"{line} -precision fp64").err


def test_a_sweep_over_width_says_where_they_do_not_fit(cli, write):
    write(TINY)
    write(A + B, "w.caffemodel")
    done = cli(f"sweep -model net.prototxt -weights w.caffemodel -over width=1,2 {QUICK}")
    assert done.status == 2 and "This is at width 2: leave -weights out." in done.err


def test_a_result_names_the_files_of_a_solver_and_of_weights_without_folders(cli, write):
    write("default_forward_type: FLOAT16 mystery: 1 " + TINY, "private/nets/net.prototxt")
    solver = write('net: "nets/net.prototxt"', "private/solver.prototxt")
    done = cli(f"time {QUICK} -model", solver, "-weights", write(A, "private/w.caffemodel"))
    assert "private" not in done.out and done.json["warnings"][0].startswith("net.prototxt:1:31: ")
    assert done.json["notes"][:2] == [
        "solver.prototxt is a solver file; using its net in net.prototxt.",
        "the weights of 1 layer are from w.caffemodel; synthetic in b.",
    ]


def test_small_files_are_read_in_little_memory(write):
    net, weights = str(write(TINY)), str(write(A, "w.caffemodel"))
    assert peak_bytes(lambda: with_caffemodels(load_spec(net), [weights])) < 2**20
