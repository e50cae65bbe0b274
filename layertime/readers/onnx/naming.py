"""Finds the module that each layer came from, where the file tells, and names it after that."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import takewhile

from onnx import NodeProto

from layertime.readers.onnx.captured import LAYER_FIELDS, Parameter, scopes_of
from layertime.readers.onnx.drafts import Draft, Value
from layertime.spec.netspec import HELPER_TYPES, path_in

_WORDS = {
    "AbsVal": "abs",
    "BNLL": "softplus",
    "Convolution": "conv",
    "Deconvolution": "deconv",
    "DynamicConvolution": "conv",
    "DynamicDeconvolution": "deconv",
    "DynamicGather": "gather",
    "InnerProduct": "fc",
    "Pooling": "pool",
    "SequenceLSTM": "lstm",
    "SequenceRNN": "rnn",
    "ShuffleChannel": "shuffle",
    "StridedSlice": "slice",
}
_BARE = ("Parameter", "Scale", "Bias")  # often a module's own parameter, such as pos_embed
_OFTEN_RESTORED = ("GELU", "HardSigmoid", "HardSwish", "Swish", "Mish", "LayerNorm", "GroupNorm")
_WEIGHT_ENDING = re.compile(r"[._/](weights?|w|W|kernel|scale|gamma|s)(_0)?(:0)?$")
_COUNTED = r"(node_.*|(p2o\.)?{op}[_@.]*\d*|n?\d*)"  # names that exporters make up


class UniqueNames:
    def __init__(self) -> None:
        self._taken: set[str] = set()
        self._uses: Counter[str] = Counter()

    def take(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            self._uses[wanted] += 1
            name = f"{wanted}_{self._uses[wanted]}"
        self._taken.add(name)
        return name


def modules_of(drafts: Sequence[Draft]) -> dict[Draft, str]:
    """As the source writes them: with dots for PyTorch, and with slashes for TensorFlow."""
    shared = _shared_scopes(drafts)
    return {draft: _module(draft, shared) for draft in drafts}


def paths_of(modules: Mapping[Draft, str], names: Mapping[Draft, str]) -> dict[Draft, str]:
    """With dots. Where a file has no scopes, a layer with weights stands for itself, and one
    without, such as a ReLU, belongs with the latest of those that made its bottoms."""
    paths: dict[Draft, str] = {}
    made: dict[Value, tuple[int, str]] = {}
    for order, (draft, module) in enumerate(modules.items()):
        paths[draft] = module.replace("/", ".")
        if not (module or draft.node.name.startswith("/") or scopes_of(draft.node) is not None):
            earlier = [made[value] for value in draft.bottoms if value in made and not draft.params]
            paths[draft] = max(earlier)[1] if earlier else path_in(names[draft])
        if draft.bottoms:
            made |= dict.fromkeys(draft.tops, (order, paths[draft]))
    return paths


def layer_names(modules: Mapping[Draft, str]) -> dict[Draft, str]:
    drafts = list(modules)
    members = defaultdict(list)
    for draft in drafts:
        if draft.type not in HELPER_TYPES:
            members[modules[draft]].append(draft)
    parents = {module[: cut.start()] for module in members for cut in re.finditer("[./]", module)}
    owners = {
        draft
        for module, group in members.items()
        for draft in _main_layers(group)
        if module and (module not in parents or (draft.params and draft.type not in _BARE))
    }
    unique = UniqueNames()
    unique.take("input")
    names = {draft: unique.take(modules[draft]) for draft in drafts if draft in owners}
    for draft in drafts:
        if draft not in names:
            names[draft] = unique.take(_lesser_name(draft, modules[draft]))
    return names


def _main_layers(group: list[Draft]) -> list[Draft]:
    """Those that a module is known by: its weighted layer, or all if it was simply called again."""
    weighted = [draft for draft in group if draft.params]
    for chosen in (weighted, group):
        if len({_word(draft) for draft in chosen}) == 1:
            return chosen
    return []


def _lesser_name(draft: Draft, module: str) -> str:
    if draft.type in _BARE and re.fullmatch(r"[a-z][\w.]*[a-z]\d?", draft.params[0].name):
        return draft.params[0].name
    if (
        not module
        and draft.type not in (*HELPER_TYPES, *_OFTEN_RESTORED)
        and _is_numbered(draft.node)
    ):
        return str(draft.node.name)  # so that it can be found in a viewer
    return f"{module}/{_word(draft)}" if module else _word(draft)


def _is_numbered(node: NodeProto) -> bool:
    return bool(re.fullmatch(rf"(p2o\.)?{re.escape(node.op_type)}[_@.]+\d+", node.name))


def _word(draft: Draft) -> str:
    op = str(draft.node.op_type)
    if draft.settings.get(LAYER_FIELDS, {}).get("propagate_down") is False:
        return "detach"
    if op == "Flatten":
        return "flatten"
    if draft.type in ("Power", "Eltwise", "Reduce") or draft.type.startswith("onnx::"):
        return op.lower()
    return _WORDS.get(draft.type, draft.type.lower())


def _module(draft: Draft, shared: int) -> str:
    node = draft.node
    if node.name.startswith("/"):
        return _traced_module(node.name)
    # The newer exporter files a convolution under the BatchNorm that it folded into it.
    weights = draft.params[3 if draft.type == "BatchNorm" else 0 :]
    weight = weights[0].name if weights else ""
    stem, endings = _WEIGHT_ENDING.subn("", weight)
    if (scopes := scopes_of(node)) is not None:
        scope = scopes[-1] if scopes else ""
        if not endings or draft.type not in ("Convolution", "Deconvolution", "InnerProduct"):
            return scope
        is_borrowed = isinstance(draft.params[0], Parameter) and not stem.startswith(f"{scope}.")
        return scope if is_borrowed and scope else stem
    if path := _path(draft):
        return "/".join(path[shared:])
    if not re.fullmatch(_COUNTED.format(op=re.escape(node.op_type)), node.name):
        return str(node.name)
    return stem if endings else ""


def _traced_module(name: str) -> str:
    """PyTorch's older exporter writes layer1.0.conv as /layer1/layer1.0/conv/Conv."""
    parts: list[str] = []
    for part in name.split("/")[1:-1]:
        if parts and part.startswith(f"{parts[-1]}."):
            parts.pop()
        parts.append(part)
    return ".".join(parts)


def _path(draft: Draft) -> list[str]:
    """The scopes in TensorFlow's model/layer/operation. tf2onnx's own nodes have none."""
    names = [draft.node.name]
    if re.search(r"__\d+$", draft.node.name):
        names += [*draft.node.output[:1], *(param.name for param in draft.params)]
    name = next((name for name in names if "/" in name), "")
    scopes = name.split(";")[0].split("/")[:-1]
    return list(takewhile(lambda scope: scope not in ("convolution", "batchnorm"), scopes))


def _shared_scopes(drafts: Sequence[Draft]) -> int:
    """How many all such paths start with. They tell nothing, unless nothing else is left."""
    paths = [path for draft in drafts if (path := _path(draft))]
    shared = takewhile(lambda scopes: len(set(scopes)) == 1, zip(*paths, strict=False))
    return min(len(list(shared)), max(map(len, paths), default=1) - 1)
