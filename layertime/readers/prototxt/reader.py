"""Reads a prototxt, or the net that a solver file names, as a `NetSpec`."""

from __future__ import annotations

import contextlib
from pathlib import Path

from layertime.errors import InputError, Kind, Place, Problem, all_at_once
from layertime.errors.places import shown_name
from layertime.readers.files import MAX_FILE_BYTES, prototxt_text, read_bytes
from layertime.readers.prototxt.checker import Checker, block, scalar
from layertime.readers.prototxt.parser import Field, parse
from layertime.readers.prototxt.upgrade import upgrade
from layertime.spec.netspec import INFERENCE_STAGE, Message, NetSpec, Origin
from layertime.support.gc_pause import collector_paused

_NET_FIELDS = {
    "TRAIN": ("train_net_param", "train_net", "net_param", "net", "test_net_param", "test_net"),
    "TEST": ("test_net_param", "test_net", "net_param", "net", "train_net_param", "train_net"),
}
_FILE_FIELDS = ("net", "train_net", "test_net", "weights")
_SOLVER_FIELDS = {*_NET_FIELDS["TRAIN"], "base_lr", "lr_policy", "max_iter", "solver_mode"}


@collector_paused()
def read_prototxt(text: str, file: str, phase: str) -> tuple[NetSpec, list[str]]:
    """The net, and any other files that belong to it. `phase` chooses among a solver's nets."""
    fields = parse(text, file)
    if not _is_solver(fields):
        return _check(fields, file), []
    net_fields, net_file = _net_of_solver(fields, phase)
    cause = f"{shown_name(file)} is a solver file; using its net in {shown_name(net_file)}."
    return _check(net_fields, net_file, Problem(Kind.NOTE, cause)), _files_of_solver(fields)


def states_inference(text: str, file: str) -> bool:
    """Whether a net's text says that it is for inference. Others are spared a second parse."""
    return INFERENCE_STAGE in text and read_prototxt(text, file, "TEST")[0].origin.is_for_inference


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
    name, warnings = net["name"] or Path(file).stem, tuple(checker.warnings())
    origin = Origin(is_for_inference=INFERENCE_STAGE in net["state"]["stage"])
    return NetSpec(name, net, warnings, notes, origin=origin)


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


def _is_solver(fields: list[Field]) -> bool:
    names = {item.name for item in fields}
    return bool(names & _SOLVER_FIELDS) and not names & {"layer", "layers"}


def _net_of_solver(fields: list[Field], phase: str) -> tuple[list[Field], str]:
    """The fields of the solver's net, and the file that holds them."""
    found = [item for name in _NET_FIELDS[phase] for item in fields if item.name == name]
    if not found:
        raise InputError(
            "this is a solver file, and it names no net.",
            fields[0].place,
            remedy="Give -model the net's own prototxt.",
        )
    item = found[0]
    if item.name.endswith("_param"):
        return block(item), item.place.file
    file = str(_locate(item))
    net = parse(prototxt_text(read_bytes(file, MAX_FILE_BYTES), file), file)
    if _is_solver(net):
        raise InputError(f"this solver names {file}, which is a solver too, not a net.", item.place)
    return net, file


def _files_of_solver(fields: list[Field]) -> list[str]:
    """Every net and weights file that a solver names and that exists, whichever phase uses it."""
    files = []
    for item in fields:
        if item.name in _FILE_FIELDS:
            with contextlib.suppress(InputError):  # a field that is not used may be malformed
                written = scalar(item, "string")
                files.append(_find(written, item))
                if item.name == "weights":  # Caffe takes a list
                    files += [_find(name.strip(), item) for name in written.split(",")]
    return [str(file) for file in files if file]


def _locate(item: Field) -> Path:
    written = scalar(item, "string")
    if found := _find(written, item):
        return found
    raise InputError(
        f"this is a solver file, and its net {written} is neither here nor beside it.",
        item.place,
        remedy="Give -model the net's own prototxt.",
    )


def _find(written: str, item: Field) -> Path | None:
    """Caffe resolves the path from where it is run, usually a folder above the solver's."""
    path = Path(written.replace("\\", "/"))
    folder = Path(item.place.file).parent
    above = [parent / path for parent in folder.absolute().parents]
    for candidate in (path, folder / path, *above, folder / path.name):
        with contextlib.suppress(OSError):
            if candidate.is_file():
                return candidate
    return None
