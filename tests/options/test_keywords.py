"""In Python, messages name keywords. A list for one run is answered with the command for it."""

import re
import shlex

import pytest

import layertime
from layertime import InputError
from layertime.options.keywords import with_keywords
from layertime.options.table import OPTIONS
from tests.helpers import dense, inputs, layer

NET = inputs(x=(2, 3)) + dense("x", "y")
A_FLAG = rf"(?<!\S)({'|'.join(option.flag for option in OPTIONS)})\b"


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        ("-time-limit must be positive.", "time_limit must be positive."),
        ("It is 8: pass -batch 8.", "It is 8: pass batch=8."),
        ("Lower -batch, or leave -batch-axis out.", "Lower `batch`, or leave `batch_axis` out."),
        ("Pass -inference or -phase TEST.", 'Pass inference=True or phase="TEST".'),
        ("Use -conv im2col,dft -fuse off.", 'Use conv=["im2col", "dft"] fuse=False.'),
        ("Pass -shape data=6,C,H,W.", 'Pass shape={"data": [6, C, H, W]}.'),
        ('As in -layer "a (2)".', 'As in layer="a (2)".'),
        ("Try that -plugin on a net.", "Try that `plugin` on a net."),
        ("Run `layertime check -gpu 0`.", None),
        ("pre-batch, a/-batch, -batch.onnx, -batches and --batch", None),
        ("Save it with -format json.", None),  # which is no keyword
    ],
)
def test_flags_become_keywords(written, shown):
    assert with_keywords(written) == (shown or written)


@pytest.mark.parametrize(
    ("call", "start"),
    [
        (lambda: layertime.time(NET, time_limit=0), "time_limit must"),
        (lambda: layertime.inspect(NET, conv="fast"), 'conv="fast" is not'),
        (lambda: layertime.explain(NET, precision="fp16"), 'precision="fp16" needs'),
        (lambda: layertime.sweep(NET), "over is missing"),
        (lambda: layertime.compare(NET, gpu=0, devices="cpu"), "Give `gpu` or `devices`"),
        (lambda: layertime.report("a.log", batch=0), "batch must"),
        (lambda: layertime.Net(NET, skip_unsupported="no"), "skip_unsupported must"),
        (lambda: layertime.time_net(layertime.Net(NET), epoch_size=0), "epoch_size must"),
    ],
)
def test_each_function_names_keywords(call, start):
    with pytest.raises(InputError) as caught:
        call()
    for text in (str(caught.value), str(caught.value.problems[0])):
        assert text.startswith(start) and not re.search(A_FLAG, text)


def test_warnings_do_too_and_the_command_line_keeps_its_flags(cli, write):
    partial = write(NET + layer("Strange", "x y", "z") + dense("z", "out"))
    with pytest.warns(UserWarning) as caught:
        layertime.Net(partial, skip_unsupported=True)
    said = " ".join(str(each.message) for each in caught)
    assert "`shape`" in said and not re.search(A_FLAG, said) and caught[0].filename == __file__
    assert "a -shape" in cli("inspect -skip-unsupported -model", partial).err


def test_a_blob_does_not_pass_for_a_value():
    with pytest.raises(InputError, match="leave `layout` out"):
        layertime.explain(NET, layer="out", layout="nhwc")


def test_a_users_own_names_stay_as_written(write):
    with pytest.raises(InputError, match=r"my -batch 3 net\.prototxt"):
        layertime.inspect("my -batch 3 net.prototxt")
    named = write(NET + layer("ReLU", "y", "z", name="relu -batch 3"))
    with pytest.raises(InputError, match=r"named a -gpu 0\. Its layers: .* relu -batch 3\."):
        layertime.explain(named, "a -gpu 0")
    unknown = write(NET + layer("Strange", "y", "z", name="-top"))
    with pytest.raises(InputError, match=r"(?s)in -top .*skip_unsupported=True"):
        layertime.Net(unknown)
    with pytest.raises(InputError, match=r"^x -gpu 0 is not one of -seed\.$"):
        layertime.Net(inputs(**{"-seed": (2, 3)}) + dense("-seed", "y")).forward(**{"x -gpu 0": 1})


@pytest.mark.parametrize(
    ("flags", "command"),
    [
        ("-conv im2col,dft -repeats 2 -label a", "compare -model lenet -conv im2col,dft"),
        ("-precision=fp32,fp64 -inference", "compare -model lenet -precision fp32,fp64 -inference"),
        ("-runtime layertime,pytorch", "compare -model lenet -runtime layertime,pytorch"),
        ("-gpu 0 -layout nchw,nhwc", "compare -model lenet -gpu 0 -layout nchw,nhwc"),
        ("-gpu 0 -launch graph,eager", "compare -model lenet -gpu 0 -launch graph,eager"),
        ("-fuse off,on", "compare -model lenet -fuse off,on"),
        ("-threads 1,2 -top 3", "sweep -model lenet -over threads=1,2"),
        ("-conv im2col,dft -batch 1,2", "sweep -model lenet -conv im2col,dft -over batch=1,2"),
    ],
)
def test_time_answers_a_list_with_the_command_for_it(cli, flags, command):
    done = cli(f"time -model lenet {flags}")
    assert done.status == 2 and done.err.endswith(f"run: layertime {command}\n")


@pytest.mark.parametrize(
    ("flags", "left_out", "kept"),
    [
        ("-format caffe", "-format caffe", ""),
        ("-output a.log -output a.json", "-output a.log", " -output a.json"),
        ("-repeats 2 -epoch-size 9 -format csv", "-repeats and -epoch-size", " -format csv"),
    ],
)
def test_that_command_says_what_it_leaves_out(cli, flags, left_out, kept):
    said = cli(f"time -model lenet -conv im2col,dft {flags}").err
    command = f"layertime compare -model lenet -conv im2col,dft{kept}"
    assert said.endswith(f"without {left_out}, which compare does not take, run: {command}\n")


def test_that_command_runs(cli, write):
    said = cli("time -fuse off,on -iterations 1 -model", write(NET, "my net.prototxt")).err
    assert cli("", *shlex.split(said.partition("run: layertime")[2])).status == 0


@pytest.mark.parametrize(
    ("model", "keywords", "remedy"),
    [
        (NET, {"conv": ["im2col", "dft"]}, "use compare."),
        (NET, {"runtime": "layertime,pytorch"}, "use compare."),
        (["lenet", "resnet20"], {}, "use compare."),
        (NET, {"threads": [1, 2]}, 'use sweep with over={"threads": [1, 2]}.'),
    ],
)
def test_so_does_the_function(model, keywords, remedy):
    with pytest.raises(InputError, match=re.escape(remedy)):
        layertime.time(model, **keywords)
