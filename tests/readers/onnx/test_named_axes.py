"""The batch, through the layers that name their axes."""

import numpy as np
import pytest

import layertime
from tests.helpers import plan_of
from tests.layers.cases import own
from tests.readers.costs import lines_run
from tests.readers.onnx.graphs import runtime_outputs
from tests.readers.onnx.single_nodes import Case, assert_outputs


def same_for_each(case, batch, values, axis=0):
    return case.given(np.repeat(np.expand_dims(values, axis), batch, axis), stored=True)


def gru(case, x, *more):
    weights = [
        case.given(np.sin(np.arange(12 * n, dtype="f")).reshape(1, 12, n), True) for n in (3, 4)
    ]
    case.add("GRU", x, *weights, None, *more, outputs="y h", hidden_size=4)


def steps_first(case, n):
    x = case.floats(5, n, 3)
    gru(case, x, case.given(np.arange(n, dtype=np.int32) + 1), case.floats(1, n, 4))


def batch_first_with_a_state(case, n):
    x = case.add("Transpose", case.floats(n, 5, 3), outputs="t", perm=[1, 0, 2])
    gru(case, x, None, case.floats(1, n, 4))


def part_of_a_state(case, n):
    """As where the states of all a net's layers are one input."""
    x = case.add("Transpose", case.floats(n, 5, 3), outputs="t", perm=[1, 0, 2])
    gru(
        case, x, None, case.add("Gather", case.floats(2, 1, n, 4), case.given(1, True), outputs="s")
    )


def learned_state(case, n):
    state = same_for_each(case, n, np.float32([[0.3, 0.1, 0.7, -0.2]]), axis=1)
    gru(case, case.floats(5, n, 3), same_for_each(case, n, np.int32(4)), state)


def arg_max(case, n):
    x = case.add("Transpose", case.floats(n, 5, 3), outputs="t", perm=[1, 0, 2])
    case.add("ArgMax", x, axis=0, keepdims=0)


def best_rows(case, n):
    x = case.floats(n, 5, 3)
    case.add("TopK", x, case.given([2], True), outputs="values places", axis=1)
    case.add("GatherElements", x, "places", axis=1)


def stored_elements(case, n):
    case.add("GatherElements", case.floats(n, 5), same_for_each(case, n, [4, 0]), axis=1)


def looked_up(case, n):
    table = case.given(np.cos(np.arange(30, dtype="f")).reshape(2, 5, 3), True)
    case.add("Gather", table, case.given(case.random.integers(0, 5, (n, 4))), axis=1)


def by_tuples(case, n):
    x, indices = case.floats(n, 5, 3), case.random.integers(0, 3, (n, 4, 2))
    case.add("GatherND", x, case.given(indices), batch_dims=1)


def assignment(case, n):
    indices = np.stack(np.meshgrid(range(n), [3, 1], indexing="ij"), -1)
    case.add("ScatterND", case.floats(n, 5, 3), case.given(indices, True), case.floats(n, 2, 3))


def fixed_grid(case, n):
    grid = np.sin(np.arange(12, dtype="f")).reshape(2, 3, 2)
    case.add("GridSample", case.floats(n, 2, 4, 4), same_for_each(case, n, grid))


def einsum(case, n):
    shared = case.given(np.cos(np.arange(12, dtype="f")).reshape(1, 3, 4), True)
    case.add("Einsum", case.floats(n, 5, 3), shared, equation="bij,bjk->kbi")


def attention(case, n):
    mask = same_for_each(case, n, np.cos(np.arange(35, dtype="f")).reshape(1, 5, 7))
    new, past = [case.floats(n, 5, 6) for _ in "qkv"], [case.floats(n, 2, 2, 3) for _ in "kv"]
    case.add("Attention", *new, mask, *past, outputs="y k v", q_num_heads=2, kv_num_heads=2)


def scaled_filters(case, n):
    x, w = case.floats(n, 2, 4, 4), case.add("Tanh", case.floats(5, 2, 3, 3), outputs="w")
    case.add("Conv", x, w)


def built(build, batch):
    case = Case(opset=23)
    build(case, batch)
    return case


@pytest.mark.parametrize(("old", "new"), [(1, 3), (2, 4), (2, 1)])
@pytest.mark.parametrize(
    "build",
    [
        *(steps_first, batch_first_with_a_state, learned_state, arg_max, best_rows),
        *(stored_elements, looked_up, by_tuples, assignment, fixed_grid, einsum, attention),
        *(part_of_a_state, scaled_filters),
    ],
)
def test_another_batch_is_the_graph_made_for_it(build, old, new):
    net = layertime.Net(built(build, old).save(), layertime.TEST, batch=new, threads=1)
    case = built(build, new)
    assert_outputs(net.forward(**case.feeds), runtime_outputs(case.save(), case.feeds))


def test_an_open_batch_reaches_the_state():
    path = built(batch_first_with_a_state, 1).save(dynamic={"in0": 0, "in1": 1})
    assert layertime.inspect(path, batch=4).blobs["h"] == [1, 4, 4]


def test_open_time_steps_are_no_batch():
    path = built(learned_state, 2).save(dynamic={"in1": 0})
    with pytest.raises(layertime.InputError, match=r'Pass shape=\{"in1"'):
        layertime.inspect(path)
    assert layertime.inspect(path, shape={"in1": (9, 2, 3)}).batch == 2


@pytest.mark.parametrize(
    ("op", "shapes", "attributes"),
    [
        ("Einsum", [(2, 3), (2, 3)], {"equation": "ad,bd->ab"}),
        ("Einsum", [(2, 3)], {"equation": "bd->d"}),
        ("ArgMax", [(2, 3)], {"axis": 0}),
    ],
)
def test_images_that_meet_keep_their_number(op, shapes, attributes):
    case = Case()
    case.add(op, *(case.floats(*shape) for shape in shapes), **attributes)
    with pytest.raises(layertime.InputError, match="cannot change from 2 to 3"):
        layertime.inspect(case.save(), batch=3, batch_axis=0)


def test_a_template_that_grows_with_the_batch_is_refused():
    case = Case()
    x, w = case.floats(2, 3, 4, 4), case.floats(2, 3, 1, 1)
    features = case.add("Conv", x, case.floats(3, 3, 1, 1, stored=True), outputs="features")
    case.add("Conv", features, w)
    case.check()
    with pytest.raises(layertime.InputError, match="cannot change from 2 to 3"):
        layertime.inspect(case.save(), batch=3)


def test_finding_the_batch_of_many_states_takes_steps_in_proportion():
    def steps(count):
        case = Case()
        x, weights = case.floats(5, 1, 3), [case.floats(1, 3, 3, stored=True) for _ in "wr"]
        for index in range(count):
            state = case.floats(1, 1, 3)
            case.add("RNN", x, *weights, None, None, state, outputs=f"- h{index}", hidden_size=3)
            x = f"h{index}"
        return lines_run(lambda: layertime.inspect(case.save()))

    steps(1)  # imports are not the model's cost
    assert steps(80) < 1.2 * 4 * steps(20)


@pytest.mark.parametrize(("layout", "top"), [("false", (5, 1, 7, 4)), ("true", (7, 2, 1, 4))])
def test_in_a_prototxt_too(layout, top):
    text = own("GRU", f"num_output: 4 batch_first: {layout}", x=(5, 2, 3))
    assert plan_of(text, batch=7).blobs["y"].shape == top


@pytest.mark.parametrize("build", [steps_first, best_rows, assignment, einsum, attention])
def test_a_converted_model_is_the_same_net(build, cli):
    path = built(build, 2).save()
    assert cli("convert -output net.prototxt -model", path).status == 0
    old, new = (layertime.inspect(model) for model in (path, "net.prototxt"))
    assert (new.batch, new.blobs, new.forward_macs) == (2, old.blobs, old.forward_macs)
