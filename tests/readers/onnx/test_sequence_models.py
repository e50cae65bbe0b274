"""LSTM, GRU and RNN, against ONNX Runtime."""

import numpy as np
import pytest

import layertime
from tests.readers.onnx.graphs import parameter_shapes, runtime_outputs, types_of
from tests.readers.onnx.single_nodes import Case, seeds

PARTS, GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}, {"LSTM": 3, "GRU": 2, "RNN": 1}
# With how many of alpha and beta each takes.
ACTIVATIONS = {
    **dict.fromkeys(("Sigmoid", "Tanh", "Relu", "Softplus", "Softsign"), 0),
    **dict.fromkeys(("ThresholdedRelu", "LeakyRelu", "Elu"), 1),
    **dict.fromkeys(("Affine", "ScaledTanh", "HardSigmoid"), 2),
}
every_operator = pytest.mark.parametrize("op", PARTS)


def recurrent(case, op, **attributes):
    """With some of its optional inputs, each stored or not."""

    def optional(*shape):
        return case.floats(*shape, stored=case.pick(False, True)) if case.pick(0, 1, 1) else None

    direction = case.pick(None, "forward", "reverse", "bidirectional", "bidirectional")
    ways, (steps, batch, depth, width) = 1 + (direction == "bidirectional"), case.sizes(4, 2)
    rows, operands = PARTS[op] * width, [case.floats(steps, batch, depth)]
    for columns in (depth, width):
        operands.append(
            case.add(
                "Neg",
                case.floats(ways, rows, columns, stored=case.pick(0, 1, 1)),
                outputs=f"w{len(operands)}",
            )
        )
    operands.append(optional(ways, 2 * rows))
    lengths = case.random.integers(0, steps + 1, batch, np.int32)
    operands.append(case.given(lengths, case.pick(False, True)) if case.pick(0, 1) else None)
    operands.append(optional(ways, batch, width))
    if op == "LSTM":
        operands += [optional(ways, batch, width), optional(ways, 3 * width)]
        attributes["input_forget"] = case.pick(0, 0, 1)
    if op == "GRU":
        attributes["linear_before_reset"] = case.pick(0, 1)
    outputs = case.pick("y", "y h", "- h", *["y h c", "- - c"] * (op == "LSTM"))
    case.add(op, *operands, outputs=outputs, hidden_size=width, direction=direction, **attributes)
    return ways


@every_operator
@seeds(16)
def test_inputs_directions_and_outputs(op, seed):
    case = Case(seed, opset=[7, 14, 22][seed % 3])
    recurrent(case, op, clip=case.pick(None, 0.6))
    assert sum(op in type for type in types_of(case.check()).split()) == 1


@every_operator
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(op, name):
    case = Case([len(op), *name.encode()])
    count = recurrent(case, op) * GATES[op]
    names = [name, *(case.pick(*ACTIVATIONS) for _ in range(count - 1))]
    attributes = {"activations": names}
    for least, setting in enumerate(("activation_alpha", "activation_beta"), 1):
        taking = count if op == "RNN" else sum(ACTIVATIONS[each] >= least for each in names)
        if taking:
            attributes[setting] = case.random.uniform(0.1, 0.9, taking).tolist()
    case.set(**attributes)
    case.check()


@every_operator
@seeds(4)
def test_the_batch_may_come_first(op, seed):
    """ONNX Runtime lacks that layout, so it gets the usual one."""
    case = Case(seed)
    recurrent(case, op)
    usual = runtime_outputs(case.save(), case.feeds)
    node = case.nodes[-1]
    for name in filter(None, (node.input[0], *node.input[5:7])):
        arrays = case.feeds if name in case.feeds else case.stored
        arrays[name] = arrays[name].swapaxes(0, 1)
    case.set(layout=1)
    case.check({name: np.moveaxis(values, -2, 0) for name, values in usual.items()})


def test_weights_are_parameters_and_unread_states_are_no_outputs():
    case = Case()
    x, shapes = case.floats(5, 2, 3), [(1, 16, 3), (1, 16, 4), (1, 32)]
    zeros = case.given(np.zeros((1, 2, 4), np.float32), True)
    weights = [case.floats(*shape, stored=True) for shape in shapes]
    case.add("LSTM", x, *weights, None, zeros, zeros, outputs="y h c", hidden_size=4)
    net = case.check(outputs="y")
    assert parameter_shapes(net) == shapes and types_of(net) == "SequenceLSTM Silence"


@pytest.mark.parametrize(
    ("attributes", "rows", "message"),
    [
        ({"activations": ["Sigmoid", "Gelu"]}, 12, "unsupported: GRU with the activation Gelu"),
        ({"activations": ["Sigmoid"]}, 12, "it needs 2 activations"),
        ({"activations": ["Sigmoid", "Affine"]}, 12, "AFFINE lacks its alpha or beta"),
        ({}, 16, "in1 must be 1×12×3"),
    ],
)
def test_what_cannot_be_read_is_named(attributes, rows, message):
    case = Case()
    x, weights = case.floats(5, 2, 3), [case.floats(1, rows, n, stored=True) for n in (3, 4)]
    case.add("GRU", x, *weights, hidden_size=4, **attributes)
    with pytest.raises(layertime.InputError, match=message):
        layertime.inspect(case.save())
