"""`report -by`: saved runs as grids of images/s."""

import csv
import io
import re

import pytest

import layertime
from layertime.reports.formats import terminal
from layertime.reports.pages.grid import grid_document
from layertime.reports.view import View
from layertime.results.comparison import Comparison
from layertime.results.result import Energy, WrongLayer
from layertime.saved.overwriting import check_replaceable
from tests.helpers import DATA, result_of
from tests.reports.sketches import HOSTILE

LOG = DATA / "caffe-lenet.log"
FORWARD, BOTH = "Forward, images/s", "Forward + backward, images/s"


def run_on(card="K40", ms=10.0, cudnn=None, watts=None, **settings):
    """10 images a batch: forward makes 10,000 / ms images/s, and with backward a third of that."""
    run = result_of({"a": [ms] * 3}, **{"conv": "cudnn" if cudnn else "im2col"} | settings)
    run.machine = {"device": "gpu 0", "name": card, "cudnn": cudnn}
    run.layers[0].engine = run.settings.conv
    if watts:
        rate = 1e4 / ms / 3
        run.energy = Energy(
            watts=watts,
            joules_per_image=watts / rate,
            images_per_s_per_watt=rate / watts,
            seconds=1,
        )
    return run


def grids(text):
    """Each table's lines of cells, by its title."""
    found = re.findall(r"^(Forward.*(?:\n  .*)?)\n(.*)\n-+\n((?:.+\n?)+)", str(text), re.M)
    return {
        " ".join(title.split()): [re.split("  +", x) for x in (header, *body.splitlines())]
        for title, header, body in found
    }


def by(axes, *runs):
    return grids(layertime.report(runs, by=axes))


def rows_in(text):
    return list(csv.DictReader(io.StringIO(text)))


@pytest.fixture
def classic(tmp_path):
    runs = {
        "a": run_on("K40", 2, "10.0.1", watts=200),
        "b": run_on("K40", 10, watts=100),
        "c": run_on("K40", 5, "9.1.0"),
        "d": run_on("Titan", 4),
    }
    for name, run in runs.items():
        layertime.save_result(run, tmp_path / f"{name}.json")
    return "report a.json b.json c.json d.json -by device,engine"


def test_the_classic_table(cli, classic, tmp_path):
    work, header = "net, batch 10, fp32, phase TRAIN", ["device", "im2col", "cudnn 9.1.0"]
    header.append("cudnn 10.0.1")
    out = cli(classic).out
    assert grids(out) == {
        f"{FORWARD}: {work}": [
            header,
            ["K40", "1000", "2000", "5000"],
            ["Titan", "2500", "–", "–"],
        ],
        f"{BOTH}: {work}, all gradients": [
            header,
            ["K40", "333", "667", "1667"],
            ["Titan", "833", "–", "–"],
        ],
        f"{BOTH} per watt: {work}, all gradients": [
            ["device", "im2col", "cudnn 10.0.1"],
            ["K40", "3.33", "8.33"],
        ],
    }
    files = iter(sorted(tmp_path.glob("*.json")))
    assert f"{layertime.report(files, by=('device', 'engine'))}\n" == out
    assert "d.json" not in out and "d.json" in cli(f"{classic} -details").out


def test_every_format_has_it_and_may_be_written_again(cli, classic, tmp_path):
    names = ("g.txt", "g.md", "g.csv", "g.json", "g.html", "g.svg")
    assert cli(classic, *(f"-output={name}" for name in names)).status == 0
    _, markdown, table, _, page, figure = ((tmp_path / x).read_text("utf-8") for x in names)
    assert re.search(r"\| K40 +\| +1000 \| +2000 \| +5000 \|", markdown)
    first = rows_in(table)[0]
    assert [first[key] for key in ("run", "device", "engine")] == ["a.json", "K40", "cudnn 10.0.1"]
    figures = ("forward_images_per_s", "images_per_s", "watts", "images_per_s_per_watt")
    assert [float(first[x]) for x in figures] == pytest.approx([5000, 5000 / 3, 200, 25 / 3])
    for drawing in (page[page.index("<svg") :], figure):
        assert all(f">{x}</text>" in drawing for x in ("Titan", "cudnn 9.1.0", "5000", "8.33"))
    cell = cli(f"{classic} -format json").json["grids"][0]["cells"][0]
    assert cell == {"row": "K40", "column": "cudnn 10.0.1", "run": "a.json", "value": 5000}
    for name in names:
        check_replaceable(name)
    assert "holds a grid" in cli("report g.json").err


def test_a_bar_is_as_long_as_its_cell_says():
    figure = layertime.report(run_on(), run_on("Titan", 4), by="device,engine").plot()
    assert [bar.get_width() for bar in figure.axes[0].patches] == pytest.approx([1000, 2500])


def changed(name):
    run = run_on("Titan", batch=20 if name == "batch" else 10)
    if name == "name":
        run.net.name = "other"
    elif name == "layers":
        run.layers[0].forward.flops *= 2
    elif name == "input":
        run.layers[0].shape = [10, 16]
    elif name == "partial":
        run.net.skipped = ["rare"]
    elif name != "batch":
        setattr(run.settings, name, {"precision": "fp16", "phase": "TEST", "width": 0.5}[name])
    return run


@pytest.mark.parametrize(
    ("name", "axis", "said"),
    [
        ("batch", "batch", "batch 20"),
        ("precision", "precision", "fp16"),
        ("phase", None, "phase TEST"),
        ("name", "model", "other"),
        ("width", "model", "width 0.5"),
        ("partial", "model", "partial net"),
        ("input", "model", "input 16"),
        ("layers", "model", "as in net (2)"),
    ],
)
def test_other_work_has_its_own_grid_unless_that_is_an_axis(name, axis, said):
    apart = by("device,engine", run_on(), changed(name))
    assert [len(rows) for rows in apart.values()] == [2] * 4
    assert [said in title for title in apart] == [False, False, True, True]
    assert f"differ in {axis or name} " in str(
        layertime.report(run_on(), changed(name), by="device,engine")
    )
    if axis:
        together = by(f"device,{axis}", run_on(), changed(name))
        assert [[len(row) for row in rows] for rows in together.values()] == [[3, 3, 3]] * 2


def test_a_net_in_two_phases_is_not_confused_with_its_namesake():
    other = changed("layers")
    other.settings.phase = "TEST"
    tables = by("device,engine", run_on(), run_on(phase="TEST"), other)
    assert [len(rows) for rows in tables.values()] == [2] * 6


@pytest.mark.parametrize("settings", [{"gradients": "parameters"}, {"backward": 1.0}])
def test_only_forward_is_shared_where_the_gradients_differ(settings):
    tables = by("device,engine", run_on(), run_on("Titan", **settings))
    sizes = [(title.partition(":")[0], len(rows) - 1) for title, rows in tables.items()]
    assert sizes == [(FORWARD, 2), (BOTH, 1), (BOTH, 1)]


def test_power_is_not_compared_between_inference_and_training():
    forward_only = run_on("Titan", watts=50, backward=0, gradients="none")
    titles = [x for x in by("device,engine", run_on(watts=50), forward_only) if "watt" in x]
    assert [title.partition(",")[0] for title in titles] == ["Forward + backward", "Forward"]


def test_a_real_log_stands_beside_our_run_of_the_same_net(cli):
    cli("time -model lenet -iterations 1 -backward caffe -fuse -output same.json")
    cli("time -model lenet -iterations 1 -width 0.5 -output narrow.json")
    tables = list(
        grids(cli("report -by device,engine", LOG, "same.json", "narrow.json").out).values()
    )
    assert [len(rows) - 1 for rows in tables] == [2, 2, 1, 1]
    ms = [float(x) for x in re.findall(r"Average \w+ pass: ([\d.]+)", LOG.read_text())]
    for rows, time in zip(tables, (ms[0], sum(ms)), strict=False):
        assert rows[1] == ["caffe-lenet.log", "–", f"{64_000 / time:.0f}"]


def test_what_a_log_does_not_say_is_no_difference_unless_the_others_differ():
    vague = run_on("Titan", precision="unknown")
    grid = layertime.report(run_on(), vague, by="device,engine")
    assert len(grids(grid)) == 2 and "does not state its precision" in str(grid)
    assert len(by("device,engine", run_on(), run_on(precision="fp16"), vague)) == 6
    unknown = [run_on(card, gradients="unknown") for card in ("K40", "Titan")]
    assert [len(rows) - 1 for rows in by("device,engine", *unknown).values()] == [2, 1, 1]


def test_two_runs_in_one_cell_get_a_row_each(cli, classic):
    layertime.save_result(run_on("K40", 20), "e.json")
    out = cli(classic, "e.json", "./e.json").out
    assert [row[:2] for row in next(iter(grids(out).values()))[1:]] == [
        ["K40", "1000"],
        ["K40, run 2", "500"],
        ["Titan", "2500"],
    ]
    assert "b.json and e.json have the same device and engine" in out


def test_a_condition_that_is_no_axis_is_named_if_it_varies():
    first, *_ = by("model,batch", run_on(), run_on("Titan", 4), run_on(fuse=True)).values()
    assert [row[0] for row in first[1:]] == [
        "net (K40)",
        "net (Titan)",
        "net (K40, fused)",
    ]
    first, *_ = by("model,label", run_on(), run_on("Titan")).values()
    assert first[0] == ["model", "net (K40)", "net (2) (Titan)"]
    assert re.search("device +K40\n", str(layertime.report(run_on(), by="model,batch")))


def test_a_run_without_a_layout_splits_no_row_or_column():
    runs = run_on(layout="nchw"), run_on(cudnn="9", layout="nhwc"), run_on("CPU")
    first, *_ = by("device,engine", *runs).values()
    assert first == [
        ["device", "im2col", "cudnn 9 (nhwc)"],
        ["K40", "1000", "1000"],
        ["CPU", "1000", "–"],
    ]


def test_an_engine_is_named_with_its_runtime():
    runs = run_on(), run_on(conv="dft"), run_on(runtime="pytorch", conv="pytorch")
    header, _ = next(iter(by("device,runtime", *runs).values()))
    assert header == ["device", "layertime (im2col)", "layertime (dft)", "pytorch"]


def test_a_mark_does_not_repeat_the_other_axis():
    runs = run_on(), run_on("Titan", conv="dft")
    for run in runs:
        run.label = run.settings.conv
    first, *_ = by("device,label", *runs).values()
    assert [row[0] for row in first[1:]] == ["K40", "Titan"]


def test_one_net_under_two_names_is_one_model():
    runs = run_on(batch=20), run_on("Titan"), run_on()
    for run, name, digest in zip(runs, ("copy", "net", "copy"), "abb", strict=True):
        run.net.name, run.net.digest = name, digest
    grid = layertime.report(runs, by="device,batch")
    assert len(grids(grid)) == 2 and "net has the layers of copy" in str(grid)
    runs[1].net.digest = "c"
    assert len(by("device,batch", *runs)) == 4


def test_a_row_means_the_same_run_in_every_grid_of_its_work():
    runs = run_on(), run_on(ms=5, gradients="parameters", watts=50), run_on(batch=20)
    names = [[row[0] for row in rows[1:]] for rows in by("device,engine", *runs).values()]
    assert names == [["K40", "K40, run 2"], ["K40"], *[["K40, run 2"]] * 2, ["K40"], ["K40"]]


@pytest.mark.parametrize("window", [30, 50, 80])
def test_a_narrow_terminal_gets_every_column_in_blocks(window):
    runs = [run_on("NVIDIA A100-SXM4-80GB", n, f"9.{n}.0", backward=0) for n in range(1, 8)]
    document = grid_document(layertime.report(runs, by="device,engine"), View(details=False))
    text = terminal.render(document, window=window)
    assert max(map(len, text.splitlines())) <= window and "No room" not in text
    assert all(f"cudnn 9.{n}.0" in text and f" {1e4 / n:.0f}" in text for n in range(1, 8))


def test_an_engine_that_left_layers_to_another_says_so(cli):
    cli("time -model lenet -batch 2 -iterations 1 -output a.json")
    [run] = layertime.report("a.json", by="device,engine").runs
    run.settings.conv = "dft"
    next(layer for layer in run.layers if layer.name == "conv2").engine = "dft"
    layertime.save_result(run, "b.json")
    lines = cli("report a.json b.json -by device,engine").out.splitlines()
    assert [x for x in lines if " ran " in x] == ["dft (b.json) ran im2col in conv1; dft in conv2."]


def test_the_axes_of_runtime_and_label():
    ours, theirs = run_on(), run_on(ms=5, runtime="pytorch", conv="pytorch")
    ours.label = theirs.label = "monday"
    first, *_ = by("label,runtime", ours, theirs).values()
    assert first == [["label", "layertime (im2col)", "pytorch"], ["monday", "1000", "2000"]]


@pytest.mark.parametrize(
    "file",
    ["comparison-v1.json", "sweep-v1.json", "logs/several-runs.log", "net-explanation-v1.json"],
)
def test_a_file_of_several_runs_brings_them_all(file):
    grid, runs = (
        layertime.report(DATA / file, by="batch,engine"),
        layertime.report(DATA / file).runs,
    )
    rates = [row["forward_images_per_s"] for row in grid.records()]
    assert rates == [run.forward_images_per_s for run in runs]


def test_a_wrong_run_is_marked_and_one_without_a_batch_is_left_out(cli):
    wrong, unbatched = run_on(), run_on("Titan")
    wrong.wrong_layers = [WrongLayer(layer="a", engine="im2col", array="output", tolerance=1e-4)]
    unbatched.net.batch, unbatched.layers[0].shape = None, [7]
    layertime.save_result(wrong, "a.json")
    layertime.save_result(unbatched, "b.json")
    done = cli("report a.json b.json -by device,engine")
    assert done.status == 1 and "1000 (wrong results)" in done.out and "Titan" not in done.out
    assert "b.json is left out" in done.err
    assert "No run in b.json has an images/s" in cli("report b.json -by device,engine").err


@pytest.mark.parametrize("name", [*HOSTILE, "=1+1", "a|b"])
def test_a_name_stays_text(cli, name):
    run = run_on(name, conv=name)
    run.net.name = name
    layertime.save_result(run, "a.json")
    line = "report a.json -by device,engine -format"
    table, markdown, sheet, page = (cli(line, x).out for x in ("table", "markdown", "csv", "html"))
    assert "\x1b" not in table + markdown + sheet + page and "<b>x" not in markdown + page
    assert page.count("</script>") == 1 and "a|b" not in markdown and ",=" not in sheet


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-by device", "two different axes"),
        ("-by device,device", "two different axes"),
        ("-by device,engine,batch", "two different axes"),
        ("-by=", "two different axes"),
        ("-by device,engin", "Did you mean engine"),
        ("-by device,engine -top 3", "-top has no effect"),
        ("-by device,engine -plot a.png:layers", "Its figures are grid"),
        ("-by device,engine -format caffe", "a single run"),
        (
            f"-by device,engine {DATA / 'explanation-v1.json'}",
            "explanation-v1.json times one layer",
        ),
    ],
)
def test_bad_input(cli, classic, flags, message):
    done = cli(f"report a.json {flags}")
    assert done.status == 2 and message in done.err


def test_bad_input_in_python():
    race = Comparison(labels=["a", "b"], runs=[run_on(), run_on()])
    for given, axes, message in (
        ([], None, "nothing to report"),
        ([3], None, "a file's name"),
        ([race, race], None, "ask for a grid"),
        ([race], 3, "no axis named 3"),
    ):
        with pytest.raises(layertime.InputError, match=message):
            layertime.report(given, by=axes)


def test_any_csv_of_runs_has_images_per_s_and_watts(cli, classic):
    total = rows_in(cli("report a.json b.json -format csv").out)[-1]
    keys = ("baseline_images_per_s", "baseline_watts", "images_per_s", "watts")
    assert [float(total[key]) for key in keys] == pytest.approx([5000 / 3, 200, 1000 / 3, 100])
    assert float(rows_in(cli("report a.json -format csv").out)[0]["watts"]) == 200
    sweep = layertime.report(DATA / "sweep-v1.json")
    sweep.runs[0].energy = run_on(watts=70).energy
    assert [row["watts"] for row in sweep.records()[:2]] == [70, None]
