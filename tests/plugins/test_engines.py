"""A user's convolution: how it is loaded, timed and checked, and what its faults say."""

import csv
import json
import re
import sys

import numpy as np
import pytest

import layertime
from layertime.options.engines import ENGINES
from tests.helpers import FORCE, assert_close, conv, inputs, layer

# A 1×1 convolution. Tests replace its lines.
SOURCE = """import numpy as np
import layertime

def forward(x, w, conv):
    y = np.einsum("nchw,fc->nfhw", x, w[:, :, 0, 0])
    return y

def backward(x, w, dy, conv):
    dx = np.einsum("nfhw,fc->nchw", dy, w[:, :, 0, 0])
    dw = np.einsum("nfhw,nchw->fc", dy, x)[:, :, None, None]
    return dx, dw

layertime.register_engine("mine", forward, backward, supports=lambda c: is_1x1(c.kernel, c))

def is_1x1(kernel, conv):
    return kernel == conv.stride == (1, 1)
"""
NET = FORCE + inputs(x=(5, 3, 4, 6)) + conv("x", "y", "num_output: 2 kernel_size: 1")
RUN = "-model net.prototxt -plugin mine.py -iterations 3"


@pytest.fixture
def plugin(write):
    def write_plugin(old="", new=""):
        assert old in SOURCE
        write(NET)
        return write(SOURCE.replace(old, new), "mine.py")

    return write_plugin


def functions():
    scope = {}
    exec(SOURCE, scope)
    return scope["forward"], scope["backward"]


def test_it_works_in_every_command(plugin, cli):
    plugin()
    runs = [cli(f"time {RUN} -conv mine -repeats 2 -format json").json]
    runs.append(cli(f"compare {RUN} -format json").json["runs"][-1])
    runs.append(cli(f"explain {RUN} -layer y -format json").json["runs"][-1])
    runs.append(cli(f"sweep {RUN} -conv mine -over batch=1,2 -format json").json["runs"][-1])
    runs.append(cli("inspect -model net.prototxt -plugin mine.py -conv mine -format json").json)
    assert [run["layers"][-1]["engine"] for run in runs] == ["mine"] * 5
    checks = cli("check -plugin mine.py -conv mine -fuse off -precision fp32 -format json").json
    assert sum(check["engine"] == "mine" for check in checks["checks"]) == 2


def test_it_gets_contiguous_arrays_and_gives_im2cols_results(make_net):
    forward, backward = functions()

    def checking(x, w, conv):
        assert x.flags.c_contiguous and w.flags.c_contiguous
        assert (conv.input_shape, conv.output_shape) == ((5, 3, 4, 6), (5, 2, 4, 6))
        return forward(x, w, conv)

    layertime.register_engine("mine", checking, backward)
    found = []
    for engine in ("mine", "im2col"):
        net = make_net(NET, conv=engine)
        net.forward()
        net.backward(y=net.blobs["y"].data)
        found.append([net.blobs["y"].data, net.blobs["x"].diff, *(p.diff for p in net.params["y"])])
    for ours, theirs in zip(*found, strict=True):
        assert_close(ours, theirs)


@pytest.mark.parametrize("threads", [1, 3])
def test_its_bias_is_added_in_pieces_with_no_wait_billed(make_net, monkeypatch, threads):
    monkeypatch.setattr("layertime.backends.cpu.convolution.base.PIECE", 40)  # 3 of the 20 rows
    forward, _ = functions()
    net = make_net(NET, conv="mine", threads=threads)
    w, b = (param.data for param in net.params["y"])
    b[...] = 3, -7
    products = forward(net.blobs["x"].data, w, None)
    assert_close(net.forward()["y"], products + np.reshape([3, -7], (2, 1, 1)))
    net.backward(y=products)
    assert_close(net.params["y"][1].diff, products.sum((0, 2, 3)))
    for timing in layertime.time_net(net, iterations=1).layers[-1].timings:
        assert set(timing.stages_ms) == {"convolution", "bias"}


@pytest.fixture
def clock(monkeypatch):
    """It moves only when told to, and by 1,000 s whenever a plug-in's results are examined."""
    now = [0.0]
    for module in ("threads", "device"):
        monkeypatch.setattr(f"layertime.backends.cpu.{module}.perf_counter", lambda: now[0])
    monkeypatch.setattr("layertime.backends.cpu.device.LEAST_WATCHED_S", np.inf)

    def sleep(seconds):
        now[0] += seconds

    monkeypatch.setattr("layertime.plugins.calling._fault_in", lambda *_: sleep(1000))
    return sleep


def test_it_is_billed_what_it_sleeps_and_not_our_conversions(make_net, clock):
    forward, backward = functions()

    def slow_forward(x, w, conv):
        clock(0.001)
        with layertime.stage("outer"):
            clock(0.02)
            with layertime.stage("gemm"):
                clock(0.3)
            clock(0.04)
        return forward(x, w, conv)

    def slow_backward(x, w, dy, conv):
        clock(5)
        return backward(x, w, dy, conv)

    layertime.register_engine("mine", slow_forward, slow_backward, flops=lambda conv: 777)
    result = layertime.time_net(make_net(NET, conv="mine"), iterations=2)
    timed = result.layers[-1]
    assert timed.forward.stages_ms == pytest.approx(
        {"other": 1, "outer": 60, "gemm": 300, "bias": 0}
    )
    assert timed.backward.stages_ms == pytest.approx({"convolution": 5000, "bias": 0})
    assert [timed.forward.mean_ms, timed.backward.mean_ms] == pytest.approx([361, 5000])
    assert [result.forward_s, result.backward_s] == pytest.approx([0.722, 10])
    assert [timed.forward.executed_flops, timed.backward.executed_flops] == [777, 1554]


@pytest.mark.parametrize(
    ("old", "new", "array"),
    [
        ("    return y", "    return y * 1.01", "output"),
        ("    return y", "    y[-1] = 0\n    return y", "output"),
        ("    return y", "    return y * np.nan", "output"),
        ("return dx, dw", "return dx[::-1], dw", "data gradient"),
        ("return dx, dw", "return dx, dw / len(x)", "parameter gradient"),
    ],
)
def test_a_wrong_one_gets_no_verdict(plugin, cli, old, new, array):
    plugin(old, new)
    done = cli(f"compare {RUN} -conv im2col,mine")
    assert done.status == 1
    assert f"mine computes wrong results, so it gets no verdict: the {array} of y" in done.out
    done = cli(f"time {RUN} -conv mine -format json")
    timed = json.loads(done.out)
    assert done.status == 1 and "Correct the engine" in done.err
    assert [wrong["array"] for wrong in timed["wrong_layers"]] == [array]
    assert any(
        "The engine mine (mine.py:4) is wrong in y" in warning for warning in timed["warnings"]
    )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("->nfhw", "->nfhq", r"mine.py:5: layer y: the forward of engine mine raised ValueError"),
        ("    return y", "    return y[0]", r"mine.py:4: .* y as 2×4×6. It must be 5×2×4×6"),
        ("    return y", "    y", r"mine.py:4: .* returned nothing. It must return y"),
        ("    return y", "    return y + 0j", r"mine.py:4: .* must hold real numbers"),
        ("    return y", "    return 1.0", r"mine.py:4: .* a float as y. It must be a NumPy"),
        ("    return y", "    return y.tolist()", r"mine.py:4: .* a list as y. It must be a NumPy"),
        ("    return y", "    np.empty(2**58)", r"mine.py:6: .* engine mine ran out of memory"),
        ("    return y", "    x *= 2\n    return y", r"mine.py:6: .* changed its input x"),
        ("    return y", "    raise SystemExit", r"mine.py:6: .* raised SystemExit"),
        ("    return dx,", "    dy[0] = 0\n    return dx,", r"mine.py:11: .* its input dy"),
        ("return dx, dw", "return None, dw", r"mine.py:8: .* returned None as dx"),
        ("return dx, dw", "return dx", r"mine.py:8: .* 1 value. It must return dx and dw"),
        ("is_1x1(c.kernel, c))", "None)", r"mine.py:13: .* must return True or False"),
        ("c.kernel", "c.size", r"mine.py:13: .* supports of engine mine raised Attr"),
        ("supports=lambda c:", "flops=lambda c: 'many' or", r"mine.py:13: .* 'many'"),
    ],
)
def test_a_fault_points_to_the_users_line(plugin, cli, old, new, message):
    lines = plugin(old, new).read_text().splitlines()
    done = cli(f"time {RUN} -conv mine")
    assert done.status == 1 and re.search(message, done.err), done.err
    number = int(re.search(r"mine.py:(\d+)", done.err)[1])
    assert done.err.endswith(f"The line is `{lines[number - 1].strip()}`\n")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("def forward(", "def forward((", r"mine.py:\d: SyntaxError"),
        ("import numpy", "import nonesuch", "mine.py:1: ModuleNotFoundError"),
        ('"mine"', '"Winograd"', "mine.py:13: Winograd is a built-in name"),
        ('"mine"', '"a,b"', "cannot be a plug-in's name"),
        ("forward(x, w, conv)", "forward(x, w)", r"takes \(x, w\). It must take \(x, w, conv\)"),
        ("layertime.register_engine", "# ", "mine.py: this plug-in registers nothing"),
    ],
)
def test_a_file_that_cannot_be_loaded(plugin, cli, old, new, message):
    plugin(old, new)
    done = cli(f"time {RUN}")
    assert done.status == 2 and re.search(message, done.err), done.err


def test_a_plug_in_is_not_overwritten_and_a_missing_one_is_named(plugin, cli):
    path = plugin()
    assert cli(f"time {RUN} -format json -output mine.py").status == 2
    assert path.read_text() == SOURCE
    assert "-plugin gone.py cannot be read" in cli("check -plugin gone.py").err


@pytest.mark.parametrize("keeps", ["weights", "input"])
@pytest.mark.filterwarnings("ignore:.*is wrong in")
def test_one_that_keeps_what_it_has_seen_is_wrong(make_net, keeps):
    (forward, backward), kept = functions(), {}

    def keeping_forward(x, w, conv):
        kept["input"] = x
        return forward(x, kept.setdefault("weights", w) if keeps == "weights" else w, conv)

    def keeping_backward(x, w, dy, conv):
        return backward(kept["input"] if keeps == "input" else x, w, dy, conv)

    layertime.register_engine("mine", keeping_forward, keeping_backward)
    alike = "num_output: 3 kernel_size: 1"
    text = FORCE + inputs(x=(2, 3, 4, 4)) + conv("x", "a", alike) + conv("a", "b", alike)
    wrong = make_net(text, conv="mine")._findings.wrong
    found = next(found for step, found in wrong.items() if step.name == "b")
    assert keeps == "weights" or found.array == "parameter gradient"


def test_a_sweep_goes_on_where_it_runs_out_of_memory(plugin, cli):
    plugin("    return y", "    np.empty(2**58 if len(x) == 7 else 0)\n    return y")
    fits, too_large = cli(f"sweep {RUN} -conv mine -over batch=2,7 -format json").json["points"]
    assert fits["problem"] is None and "mine.py:6" in too_large["problem"]


def test_what_it_prints_stays_out_of_the_json(plugin, cli):
    plugin("    return y", "    print('debugging')\n    return y")
    done = cli(f"time {RUN} -conv mine -format json")
    assert done.json["layers"][-1]["engine"] == "mine" and "debugging" in done.err


def test_check_blames_the_plug_in_and_no_driver(plugin, cli):
    plugin("== conv.stride ", "")
    done = cli("check -plugin mine.py -conv mine -fuse off -precision fp32")
    assert done.status == 1 and 'Fix mine for "1×1, stride 2"' in done.err
    assert "driver" not in done.err and "mine.py:4" in done.out


@pytest.mark.parametrize("im2col_is_wrong", [False, True])
def test_check_says_that_it_took_no_case(plugin, cli, monkeypatch, im2col_is_wrong):
    plugin("== (1, 1)", "== (99, 99)")
    if im2col_is_wrong:
        monkeypatch.setattr("layertime.backends.cpu.convolution.base.add_bias", lambda *_: None)
    done = cli("check -plugin mine.py -conv mine -fuse on -precision fp32")
    assert done.status == 1 and "mine turned down every case, so it was not tested" in done.err
    assert ("driver" in done.err) == im2col_is_wrong


def test_a_layer_that_it_turns_down_is_named(plugin, cli):
    plugin("== (1, 1)", "== (3, 3)")
    result = cli(f"time {RUN} -conv mine -format json").json
    said = "mine refused y (its supports function says no), so im2col ran instead."
    assert said in result["notes"]


def test_without_a_backward_the_result_says_whose_ran(plugin, cli):
    plugin("forward, backward,", "forward,")
    result = cli(f"time {RUN} -conv mine -format json").json
    assert "In y, mine has no backward, so that of im2col was timed." in result["notes"]
    assert "weight_gemm" in result["layers"][-1]["backward"]["stages_ms"]
    assert not result["wrong_layers"]


def test_registering_again_replaces_and_auto_never_chooses_it(make_net, monkeypatch):
    for value in (1, 2):
        layertime.register_engine("mine", lambda x, w, conv, y=value: np.full(conv.output_shape, y))
    text = inputs(x=(1, 1, 5, 5)) + conv("x", "y", "num_output: 1 kernel_size: 3 bias_term: false")
    with pytest.warns(UserWarning, match="The engine mine .* is wrong in y"):
        net = make_net(text, conv="mine")
    net.params["y"][0].data[...] = 0
    assert (net.forward()["y"] == 2).all()
    monkeypatch.setattr("layertime.measure.setup.fastest", lambda _, passes: list(passes)[-1])
    auto = make_net(text, conv="auto")._bound.kernels[-1]
    assert (auto.engine, auto.dropped) == ("dft", {})


def test_under_fusion_it_gets_the_folded_weights(make_net):
    functions()
    text = NET + layer("BatchNorm", "y", "y", name="bn") + layer("ReLU", "y", "y", name="relu")
    fused = make_net(text, layertime.TEST, backward="none", conv="mine", fuse=True)
    assert fused._bound.kernels[-1].engine == "mine"
    assert_close(fused.forward()["y"], make_net(text, layertime.TEST).forward()["y"])


def test_an_installed_one_is_found_and_a_broken_one_is_a_warning(plugin, cli, write, tmp_path):
    plugin()
    write(SOURCE, "site/installed_engine.py")
    write("Metadata-Version: 2.1\nName: course\nVersion: 1\n", "site/course-1.dist-info/METADATA")
    points = "[layertime.plugins]\ngood = installed_engine\nbad = no_such_module\n"
    write(points, "site/course-1.dist-info/entry_points.txt")
    sys.path.append(str(tmp_path / "site"))
    try:
        done = cli("time -model net.prototxt -conv mine -iterations 1 -format json")
    finally:
        sys.modules.pop("installed_engine", None)
    assert done.json["layers"][-1]["engine"] == "mine" and ENGINES["mine"].is_plugin
    assert "The installed plug-in bad (no_such_module) failed to load" in done.err


def test_a_stages_name_stays_text(plugin, cli, tmp_path):
    plugin("    return y", '    with layertime.stage("<b>$x_$</b>"):\n        return y')
    assert cli(f"time {RUN} -conv mine -output report.html").status == 0
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "<b>$" not in page and "&lt;b&gt;$x_$" in page


@pytest.mark.parametrize(("precision", "allowed"), [("fp32", 1e-4), ("fp64", 1e-9)])
def test_check_allows_what_a_race_allows(plugin, cli, precision, allowed):
    plugin("    return y", "    return y * 1.01")
    flags = f"-conv mine -precision {precision} -format json"
    [wrong] = json.loads(cli(f"time {RUN} {flags}").out)["wrong_layers"]
    checks = json.loads(cli(f"check -plugin mine.py -fuse on {flags}").out)["checks"]
    in_check = {check["tolerance"] for check in checks if check["engine"] == "mine"}
    assert wrong["tolerance"] == allowed and in_check == {allowed}


@pytest.mark.parametrize("rivals", ["im2col,mine", "mine,im2col", "mine,im2col,dft"])
@pytest.mark.parametrize("spoilt", ["y[:]", "y[-1]"])
def test_outputs_that_are_not_finite_never_look_alike(plugin, cli, monkeypatch, rivals, spoilt):
    monkeypatch.setattr("layertime.verify.values.SNAPSHOT_ELEMENTS", 1)  # the first image
    plugin("    return y", f"    {spoilt} = np.nan\n    return y")
    cli(f"compare {RUN} -conv {rivals} -output saved.json")
    pair = json.loads(cli("report saved.json -format json").out)["comparisons"][0]
    assert pair["largest_difference"] is pair["layers"][-1]["difference"] is None
    total = list(csv.DictReader(cli("report saved.json -format csv").out.splitlines()))[-1]
    assert (total["type"], total["difference"], total["agrees"]) == ("total", "", "False")
    said = r"^total .* not finite$|output: im2col not finite, dft not finite\.$"
    assert re.search(said, cli("report saved.json").out, re.M)


def test_an_unknown_engine_points_to_the_flag_that_loads_one(plugin, cli):
    plugin()
    done = cli("time -model net.prototxt -conv mine")
    assert done.status == 2 and "needs -plugin FILE.py" in done.err


@pytest.mark.parametrize("keeps", ["y", "w", "x", "gradients"])
@pytest.mark.filterwarnings("ignore:mine computes wrong")
def test_one_that_remembers_its_first_call_is_wrong(keeps):
    (forward, backward), kept = functions(), {}

    def remembered(name, value):
        return kept.setdefault(name, value) if name == keeps else value

    def keeping_forward(x, w, conv):
        return remembered("y", forward(remembered("x", x), remembered("w", w), conv))

    layertime.register_engine(
        "mine", keeping_forward, lambda *arguments: remembered("gradients", backward(*arguments))
    )
    race = layertime.compare(NET, conv=["im2col", "mine"], iterations=3)
    assert race.comparisons[0].agrees is False and race.comparisons[0].speedup is None
    assert "it may keep something between calls" in str(race.runs[1].warnings)


@pytest.mark.parametrize(("factor", "status"), [(1, 0), (2, 1)])
def test_an_input_of_zeros_hides_no_fault(plugin, cli, write, factor, status):
    plugin("    return y", f"    return y * {factor}")
    zeros = layer("Power", "x", "zeros", "power_param { scale: 0 }")
    write(inputs(x=(5, 3, 4, 6)) + zeros + conv("zeros", "y", "num_output: 2 kernel_size: 1"))
    done = cli(f"time {RUN} -conv mine")
    assert done.status == status and "could not be checked" not in done.err


def test_a_wrong_one_fails_in_other_processes_too(plugin, cli):
    plugin("    return y", "    return 2 * y")
    done = cli(f"time {RUN} -conv mine -repeats 2")
    assert done.status == 1 and "(wrong results)" in done.out


def test_checking_leaves_the_nets_values_alone(make_net):
    functions()
    mine, plain = make_net(NET, conv="mine"), make_net(NET)
    assert (mine.blobs["x"].data == plain.blobs["x"].data).all()
    assert_close(mine.params["y"][0].data, plain.params["y"][0].data)


def test_the_users_own_win_over_installed_ones(write, tmp_path):
    theirs = 'layertime.register_layer("Twice", lambda x: 0 * x)\n'
    write(SOURCE.replace("return y", "return 0 * y") + theirs, "site/course_engine.py")
    write("Metadata-Version: 2.1\nName: course\nVersion: 1\n", "site/course-1.dist-info/METADATA")
    write("[layertime.plugins]\na = course_engine\n", "site/course-1.dist-info/entry_points.txt")
    sys.path.append(str(tmp_path / "site"))
    forward, _ = functions()
    layertime.register_layer("Twice", lambda x: 2 * x)
    net = layertime.Net(NET + layer("Twice", "y", "z"), conv="mine", backward="none")
    assert sys.modules.pop("course_engine")
    w, b = (param.data for param in net.params["y"])
    assert_close(net.forward()["z"], 2 * (forward(net.blobs["x"].data, w, None) + b[:, None, None]))
