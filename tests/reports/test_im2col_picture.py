"""The figures of an explained layer, and above all that the im2col picture is true."""

import itertools
import json
from xml.etree import ElementTree

import numpy as np
import pytest
from matplotlib.figure import Figure

import layertime
from layertime.layers.im2col import im2col
from layertime.layers.window import Window
from layertime.reports.figures.picture.layout import Picture
from layertime.reports.figures.picture.scene import Position
from layertime.reports.kinds import plot_named, plots_of, render
from layertime.results.result import WrongLayer
from layertime.saved.files import load_record
from tests.helpers import DATA, conv, inputs, layer, plan_of, result_of
from tests.reports.sketches import HOSTILE, sketch

X = inputs(x=(2, 4, 9, 12))
# Nothing about it is the same along both axes. Padded, its map is 10×15, and its output 4×5.
LOPSIDED = X + conv(
    "x",
    "y",
    "num_output: 6 group: 2 kernel_size: [3, 2] stride: [2, 3] dilation: [1, 2] "
    "pad: [1, 2] pad_end: [0, 1]",
)


@pytest.fixture
def explain(cli, write):
    """Explains a net's last layer, and gives what `e.json` then holds."""

    def run(text, flags=""):
        name = plan_of(text).steps[-1].name
        line = f"explain -iterations 1 -output e.json {flags} -model"
        done = cli(line, write(text), "-layer", name)
        assert done.status == 0, done.err
        return load_record("e.json")

    return run


def wide_scene(facts):
    return Picture(facts, facts.convolution.conv).wide()


def boxes(scene, part, position=(0, 0)):
    """Left, top, right and bottom of each of a part's outlines."""
    [shape] = [shape for shape in scene.shapes if shape.part == part]
    corners = np.array([[p.at(Position(*position)) for p in each] for each in shape.outlines])
    return np.hstack([corners.min(1), corners.max(1)])


def cells_under(scene, part, position, whole, rows, columns):
    """The cells of a map or a matrix that a part covers, numbered row by row from 1."""
    [(left, top, right, bottom)] = boxes(scene, whole)
    covered = []
    for row, column in itertools.product(range(rows), range(columns)):
        x = left + (column + 0.5) * (right - left) / columns
        y = top + (row + 0.5) * (bottom - top) / rows
        if any(a < x < c and b < y < d for a, b, c, d in boxes(scene, part, position)):
            covered.append(1 + row * columns + column)
    return covered


def texts(facts, name=None):
    drawing = ElementTree.fromstring(plot_named(facts, name).file("svg", "title"))
    return [element.text for element in drawing.iter("{http://www.w3.org/2000/svg}text")]


def test_the_lit_column_is_the_one_that_holds_the_window(explain):
    facts = explain(LOPSIDED)
    window = Window((3, 2), (2, 3), (1, 2), (1, 2), pad_end=(0, 1))
    numbered = np.arange(1, 9 * 12 + 1).reshape(1, 1, 9, 12)
    matrix = im2col(np, numbered, window).reshape(6, 20)
    picture = Picture(facts, facts.convolution.conv)
    for scene in (picture.wide(), picture.narrow()):
        for index, position in enumerate(itertools.product(range(4), range(5))):
            pixels = [pixel for pixel in matrix[:, index] if pixel]  # 0 is padding
            assert cells_under(scene, "taps", position, "input", 9, 12) == pixels
            assert len(cells_under(scene, "taps", position, "padding", 10, 15)) == 6
            assert cells_under(scene, "lit-column", position, "columns", 1, 20) == [index + 1]
            assert cells_under(scene, "lit-product", position, "product", 1, 20) == [index + 1]
            assert cells_under(scene, "lit-pixel", position, "output", 4, 5) == [index + 1]


def test_the_matrices_share_one_scale():
    scene = wide_scene(sketch(96, (27, 27), 256, kernel=5, pad=2, groups=2))
    sides = []
    for part in ("weights", "columns", "product"):
        [(left, top, right, bottom)] = boxes(scene, part)
        sides += [bottom - top, right - left]
    scales = np.array(sides) / [128, 1200, 1200, 729, 128, 729]
    assert scales == pytest.approx(scales[0])
    assert not any("Not to scale" in label.text for label in scene.labels)


def test_the_picture_has_the_layers_own_numbers():
    said = texts(sketch(96, (27, 31), 256, kernel=5, pad=2, groups=2))
    assert {"96", "27", "31", "256", "128×1,200", "1,200×837", "128×837"} <= set(said)
    sentences = " ".join(said)
    assert "This is what im2col would do" in sentences
    assert "48 channels × 5×5 = 1,200 values" in sentences
    assert "20 GEMMs: 10 images × 2 groups" in sentences
    assert "This window → column 294 of 837 → output (9, 15) of 128 filters" in sentences
    assert "forward 4.00 ms 40% im2col 1.00 ms 10% GEMM 3.00 ms 30% backward 6.00" in sentences


def test_a_huge_map_makes_a_small_picture_that_says_what_is_widened():
    facts = sketch(3, (1080, 1920), 4, kernel=3, pad=1)
    assert len(plot_named(facts).html("0")) < 60_000
    scene = wide_scene(facts)
    [(left, top, right, bottom)] = boxes(scene, "weights")
    assert min(right - left, bottom - top) >= 2
    said = " ".join(label.text for label in scene.labels)
    assert "Not to scale: M and K are widened." in said
    assert "Not to scale: the window and the padding are widened." in said


@pytest.mark.parametrize(
    ("text", "flags", "true", "false"),
    [
        (X + conv("x", "y"), "", "as Caffe does it", "would"),
        (X + conv("x", "y"), "-conv winograd", "those of the winograd kernel", "as Caffe"),
        (X + conv("x", "y"), "-conv dft", "what im2col would do", "no GEMM"),
        (X + conv("x", "y", "num_output: 4 kernel_size: 3 group: 4"), "", "no GEMM", "needs"),
        (X + conv("x", "y", "num_output: 3 kernel_size: 1"), "", "copies no columns", "would"),
        (X + conv("x", "y", "num_output: 3 kernel_size: 1 stride: 2"), "", "needs", "already"),
        (X + conv("x", "c") + layer("ReLU", "c", "y"), "-fuse -inference", "fused", "backward"),
        (inputs(x=(2, 4, 30)) + conv("x", "y"), "", "column 15 of 30 → output (15)", "at row"),
        (inputs(a=(2, 4, 5, 5), b=(2, 4, 5, 5)) + conv("a b", "y z"), "", "4 GEMMs", "would"),
    ],
    ids=["im2col", "winograd", "dft", "depthwise", "1×1", "strided 1×1", "fused", "1-D", "two"],
)
def test_it_says_how_it_relates_to_the_kernel_that_ran(explain, text, flags, true, false):
    facts = explain(text, flags)
    picture = Picture(facts, facts.convolution.conv)
    labels = [label.text for label in picture.wide().labels]
    said = " ".join([plot_named(facts).caption, picture.readout_at(picture.start), *labels])
    assert true in said and false not in said


@pytest.mark.parametrize(
    ("text", "names"),
    [
        (X + conv("x", "y"), "im2col stages roofline samples"),
        (X + conv("x", "y", kind="Deconvolution"), "stages roofline samples"),
        (inputs(x=(1, 2, 3, 3, 3)) + conv("x", "y"), "stages roofline samples"),
        (X + layer("Flatten", "x", "y"), "stages samples"),
    ],
    ids=["convolution", "deconvolution", "3-D", "no work"],
)
def test_which_figures_a_layer_has(explain, text, names):
    facts = explain(text)
    assert [plot.name for plot in plots_of(facts)] == names.split()
    forward = plot_named(facts, "stages").figure("title").axes[0]
    assert forward.get_yticklabels()[0].get_text() == f"{facts.layer.engine} total"


def test_a_saved_explanation_gives_the_same_picture(no_charts, cli, write, tmp_path):
    line = "explain -layer y -iterations 1 -output e.json -output a.html -plot a.svg -model"
    assert cli(line, write(LOPSIDED)).status == 0
    page = (tmp_path / "a.html").read_text(encoding="utf-8")
    assert 'data-part="lit-column"' in page and page == cli("report e.json -format html").out
    assert "A window becomes a column" in (tmp_path / "a.svg").read_text(encoding="utf-8")


@pytest.mark.parametrize("name", ["explanation-v1.json", "depthwise-explanation-v1.json"])
def test_an_older_explanation_has_a_page_without_the_picture(cli, name):
    done = cli("report -format html", DATA / name)
    assert "Stages by engine" in done.out and "ms forward" in done.out
    assert "data-part" not in done.out


def test_a_damaged_geometry_is_refused(explain, cli, write, tmp_path):
    explain(LOPSIDED)
    content = json.loads((tmp_path / "e.json").read_text())
    damages = [{"groups": count} for count in (0, 1, 4)]
    damages += [{"stride": value} for value in ([0, 3], [2], [1, 1], None, "2")]
    damages += [{"kernel": [30, 2]}, {"kernel": [4, 2]}, {"size": [10, 12]}, {"pad": [-1, 2]}]
    damages += [{"images": 3}, {"channels": 6}, {"filters": 8}, {"dilation": [0, 2]}]
    damaged = [content | {"convolution": content["convolution"] | each} for each in damages]
    for each in [*damaged, content | {"params": []}]:
        done = cli("report -format html", write(json.dumps(each), "bad.json"))
        assert done.status == 2 and "bad.json is damaged: convolution" in done.err


@pytest.mark.parametrize("width", [10, 4.2])
def test_stages_are_named_and_laid_end_to_end_for_each_engine(width):
    facts, mine = sketch(4, (9, 9), 4, kernel=3), result_of({"y": [7.0]}, backward=None)
    mine.layers[0].engine = "mine"
    mine.layers[0].forward.stage_samples_ms = {"shuffle": [5.0], "einsum": [2.0]}
    mine.wrong_layers = [WrongLayer(layer="y", engine="mine", array="output", tolerance=1e-4)]
    facts.runs.append(mine)
    figure = Figure(figsize=(width, 4))
    plot_named(facts, "stages").draw(figure)
    forward, backward = figure.axes
    names = ", ".join(label.get_text() for label in forward.get_yticklabels())
    assert names == "tuned total, im2col, GEMM, mine total, (wrong results), shuffle, einsum"
    bars = [[(bar.get_x(), bar.get_width()) for bar in axes.patches] for axes in figure.axes]
    assert bars[0] == [(0, 4), (0, 1), (1, 3), (0, 7), (0, 5), (5, 2)]
    assert bars[1] == [(0, 6), (0, 3.5), (3.5, 2.5)]
    assert forward.get_xlim() == backward.get_xlim()
    facts.runs.reverse()
    assert "It computes wrong results." in texts(facts)


def test_a_borrowed_backward_is_not_passed_off_as_a_plugins(plugins, explain):
    layertime.register_engine("mine", lambda x, w, _: np.einsum("nchw,fcij->nfhw", x, w))
    facts = explain(X + conv("x", "y", "num_output: 3 kernel_size: 1"), "-conv mine")
    for name in ("im2col", "stages"):
        assert "mine has no backward, so im2col's backward" in plot_named(facts, name).caption


def test_many_stages_are_summed_but_for_the_longest():
    facts = sketch(4, (9, 9), 4, kernel=3)
    facts.layer.forward.stage_samples_ms = {f"step{ms}": [float(ms)] for ms in range(1, 21)}
    said = " ".join(texts(facts))
    assert "step13 13.0 ms" in said and "step12" not in said and "12 more 78.0 ms" in said


def test_names_stay_text():
    facts = sketch(4, (9, 9), 4, kernel=3)
    facts.layer.name, facts.layer.engine = "".join(HOSTILE), "<b>\x1b$x$"
    facts.layer.forward.stage_samples_ms = {name: [1.0] for name in HOSTILE}
    shown = {name.replace("\x1b", r"\x1b") for name in HOSTILE}
    assert shown <= set(texts(facts, "im2col")) and shown <= set(texts(facts, "stages"))
    page = render(facts, "html")
    assert page.count("</script>") == page.count("<script>")
    assert "<b>x" not in page and "<b>\\" not in page and "\x1b" not in page
