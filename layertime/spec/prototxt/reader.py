"""Reads a prototxt, or the net that a solver file names, as a `NetSpec`."""

from __future__ import annotations

from pathlib import Path

from layertime.errors import InputError, Kind, Place, Problem, all_at_once
from layertime.file_names import shown_name
from layertime.gc_pause import collector_paused
from layertime.spec.message import Message
from layertime.spec.netspec import NetSpec
from layertime.spec.prototxt.checker import Checker
from layertime.spec.prototxt.parser import Field, parse
from layertime.spec.prototxt.solver import files_of_solver, is_solver, net_of_solver
from layertime.spec.prototxt.upgrade import upgrade


@collector_paused()
def read_prototxt(text: str, file: str, phase: str) -> tuple[NetSpec, list[str]]:
    """The net, and any other files that belong to it. `phase` chooses among a solver's nets."""
    fields = parse(text, file)
    if not is_solver(fields):
        return _check(fields, file), []
    net_fields, net_file = net_of_solver(fields, phase)
    cause = f"{shown_name(file)} is a solver file; using its net in {shown_name(net_file)}."
    return _check(net_fields, net_file, Problem(Kind.NOTE, cause)), files_of_solver(fields)


def spec_from_text(text: str, file: str = "net.prototxt") -> NetSpec:
    return _check(parse(text, file), file)


def _check(fields: list[Field], file: str, *notes: Problem) -> NetSpec:
    checker = Checker()
    net = checker.message("net", upgrade(fields), Place(file, 1, 1))
    for layer in net["layer"]:
        if layer["include"] and layer["exclude"]:
            cause = "a layer may have include rules or exclude rules, not both."
            place = layer.place_of("exclude")
            checker.problems.append(Problem(Kind.INVALID, cause, "Remove one kind.", place))
    if checker.problems:
        raise all_at_once(checker.problems)
    if not net["layer"]:
        remedy = "Give -model a net's prototxt."
        empty = Problem(Kind.INVALID, "this file defines no layer.", remedy, net.place)
        raise all_at_once([empty, *checker.warnings()])
    _replace_old_inputs(net)
    return NetSpec(net["name"] or Path(file).stem, net, tuple(checker.warnings()), notes)


def _replace_old_inputs(net: Message) -> None:
    """Old files have `input`, `input_dim` and `input_shape` where new ones have an Input layer."""
    # Caffe drops an `input` that has no shape; some files repeat their Input layer's name so.
    made = {top for layer in net["layer"] if not layer["bottom"] for top in layer["top"]}
    has_shapes = net["input_dim"] or net["input_shape"]
    if net["input"] and (has_shapes or not made.issuperset(net["input"])):
        net.values["layer"].insert(0, _input_layer(net))
    for name in ("input", "input_dim", "input_shape"):
        net.values.pop(name, None)


def _input_layer(net: Message) -> Message:
    place, dims = net.place_of("input"), net["input_dim"]
    rank = 5 if len(dims) == 5 * len(net["input"]) else 4  # C3D's blobs have five axes
    if dims and (net["input_shape"] or len(dims) != rank * len(net["input"])):
        raise InputError(
            "each input takes either four input_dim values (five in a 3-D net) or one input_shape. "
            f"Here {len(net['input'])} input(s) have {len(dims)} input_dim values.",
            net.place_of("input_dim"),
        )
    shapes = net["input_shape"] or [
        Message("shape", net.place_of("input_dim", start), {"dim": dims[start : start + rank]})
        for start in range(0, len(dims), rank)
    ]
    settings = Message("input_param", place, {"shape": shapes})
    values = {"name": ["input"], "type": ["Input"], "top": net["input"], "input_param": [settings]}
    return Message("layer", place, values, {"top": net.places["input"]})
