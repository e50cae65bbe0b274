"""Works out what a data layer would deliver, without opening its data.

`InputShapes` offers guesses, and `PendingInputs` settles on those that the first reader accepts.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from layertime.errors import InputError, Kind, Problem
from layertime.graph.input_clues import Clues, Guess
from layertime.graph.plan import Edge, check_size
from layertime.layers.base import Layer, Shape, find_type
from layertime.layers.convolution import Convolution
from layertime.layers.shaping import ShuffleChannel
from layertime.layers.sliding import KERNEL, PAD, STRIDE, Sliding, written_values
from layertime.options.records import NetOptions
from layertime.spec.batching import with_length
from layertime.spec.netspec import LayerSpec, NetSpec, layer_spec
from layertime.support.units import shape_text

_LEGACY_AXES = ("num", "channels", "height", "width")
_LABEL_READERS = ("SoftmaxWithLoss", "Accuracy", "InfogainLoss")
_CHANGING_RANK = ("Reshape", "Flatten", "InnerProduct", "Reduction", "Embed")


class InputShapes:
    """Offers shapes for inputs, in the file's order. -batch moves the net's batch axes."""

    def __init__(self, net: NetSpec, specs: list[LayerSpec], options: NetOptions) -> None:
        self.net_name, self.options = net.name, options
        self._sources = _sources_by_first_top(net, options.phase)
        self._batch_axes = net.batching.axes if net.batching else {}
        self._volumes = _blobs_needed_as_volumes(specs)
        self._classes = _count_classes(specs)
        self._labels = {name for spec in specs if _reads_labels(spec) for name in spec.bottoms[1:2]}

    def guesses(self, spec: LayerSpec, top: int) -> list[Guess]:
        """The likeliest first. There are none for labels, or where the file gives no clue."""
        name = spec.tops[top]
        given = self.options.shape.get(name)
        shape = tuple(map(int, given)) if given is not None else _stated(spec, top)
        if shape is not None:
            return [Guess(self._rebatched(name, shape))]
        if top > 0:
            return []
        clues = Clues(spec, self.net_name, self._classes, self._sources.get(spec.tops[0], ()))
        return [
            guess._replace(
                shape=self._rebatched(name, guess.shape),
                alternative=self._rebatched(name, guess.alternative),
            )
            for guess in clues.guesses(spec.tops[0] in self._volumes)
        ]

    def flag_for(self, blob: str, batch: int | None = None) -> str:
        """The flag that gives a blob its shape, with letters for the sizes to fill in."""
        if blob in self._labels:
            return f"-shape {blob}={batch or 'N'} (or {batch or 'N'},1,H,W for a label a pixel)"
        sizes = "C,FRAMES,H,W" if blob in self._volumes else "C,H,W"
        return f"-shape {blob}={batch or 'N'},{sizes}"

    def no_clue(self, spec: LayerSpec, top: int) -> InputError:
        flag = self.flag_for(spec.tops[top], Clues(spec, self.net_name).written("batch_size"))
        return spec.error(
            f"the file does not say what shape {spec.tops[top]} has, and its data is never opened.",
            remedy=f"Pass {flag} with its real sizes.",
            kind=Kind.MISSING_SHAPE,
        )

    def _rebatched(self, name: str, shape: Shape) -> Shape:
        if self.options.batch and (axis := self._batch_axes.get(name, len(shape))) < len(shape):
            return with_length(shape, axis, self.options.batch)
        return shape


def label_guesses(image: Shape | None, scores: Shape | None) -> list[Guess]:
    """Shapes for a label that comes with `image` and is compared with `scores`."""
    guesses = [Guess(shape[:1], "one label an image") for shape in (image, scores) if shape]
    maps = [shape for shape in (scores, image) if shape and len(shape) > 2]
    guesses += [Guess((shape[0], 1, *shape[2:]), "one label a pixel") for shape in maps]
    if scores:
        guesses.append(Guess(scores, "one target for each output"))
    return list(dict.fromkeys(guesses))


def _sources_by_first_top(net: NetSpec, phase: str) -> dict[str, list[LayerSpec]]:
    """The layers without bottoms, whatever their rules."""
    sources: dict[str, list[LayerSpec]] = {}
    for layer in net.fields["layer"]:
        if layer["top"] and not layer["bottom"]:
            sources.setdefault(layer["top"][0], []).append(layer_spec(layer, phase))
    return sources


def _reads_labels(spec: LayerSpec) -> bool:
    name, _ = find_type(spec.type) or (spec.type, None)
    return name in _LABEL_READERS


def _count_classes(specs: list[LayerSpec]) -> int | None:
    """The outputs of the InnerProduct that the first SoftmaxWithLoss reads, if there is one."""
    outputs: dict[str, int | None] = {}
    for spec in specs:
        name, _ = find_type(spec.type) or (spec.type, None)
        if name == "SoftmaxWithLoss" and spec.bottoms:
            return outputs.get(spec.bottoms[0])
        outputs.update(dict.fromkeys(spec.tops, spec.fields["inner_product_param"]["num_output"]))
    return None


def _blobs_needed_as_volumes(specs: list[LayerSpec]) -> set[str]:
    """Those that reach a 3-D window without passing a layer that could add an axis."""
    volumes: set[str] = set()
    for spec in reversed(specs):
        name, kind = find_type(spec.type) or (spec.type, None)
        if name in _CHANGING_RANK:
            continue
        is_3d = kind is not None and issubclass(kind, Sliding) and _has_3d_window(kind, spec)
        if is_3d or not volumes.isdisjoint(spec.tops):
            volumes.update(spec.bottoms)
    return volumes


def _has_3d_window(kind: type[Sliding], spec: LayerSpec) -> bool:
    if kind.c3d_block:
        return True
    config = spec.fields[kind.block]
    if config.get("axis", 1) != 1:  # then its three axes may be those of an ordinary image
        return False
    if "kernel_d" in config:
        return True
    lists = [written_values(config, setting).values() for setting in (KERNEL, STRIDE, PAD)]
    return any(len(values) == 3 for written in lists for values in written)


def _stated(spec: LayerSpec, top: int) -> Shape | None:
    dummy, memory = spec.fields["dummy_data_param"], spec.fields["memory_data_param"]
    if shapes := spec.fields["input_param"]["shape"] or dummy["shape"]:
        lists = [shapes]
    elif any(name in dummy for name in _LEGACY_AXES):
        lists = [dummy[name] for name in _LEGACY_AXES]
    elif all(name in memory for name in ("batch_size", *_LEGACY_AXES[1:])):
        image = tuple(memory[name] for name in ("batch_size", *_LEGACY_AXES[1:]))
        return None if top else image
    else:
        return None
    if any(len(values) not in (1, len(spec.tops)) for values in lists):
        raise spec.error("give one shape for all tops, or one for each.")
    chosen = [values[top % len(values)] for values in lists]
    return tuple(chosen[0]["dim"] if shapes else chosen)


MOST_COMBINATIONS = 128
# Groups that do not divide the channels are a mistake in the layer, not a clue to its input.
_GROUPED = (Convolution, ShuffleChannel)


@dataclass
class _Pending:
    spec: LayerSpec
    top: int
    guesses: list[Guess]
    tops: list[Edge]

    @property
    def image(self) -> Edge:
        return self.tops[0]


class PendingInputs:
    def __init__(self, shapes: InputShapes) -> None:
        self._shapes = shapes
        self.notes: list[Problem] = []  # one for each shape that was assumed
        self._pending: dict[Edge, _Pending] = {}

    def __contains__(self, edge: Edge) -> bool:
        return edge in self._pending

    def add(self, spec: LayerSpec, tops: list[Edge], top: int, guesses: list[Guess]) -> None:
        self._pending[tops[top]] = _Pending(spec, top, guesses, tops)

    def build_reader(self, kind: type[Layer], spec: LayerSpec, bottoms: list[Edge]) -> Layer:
        """The layer, on the first combination of guesses that it accepts. That settles them."""
        waiting = list(dict.fromkeys(edge for edge in bottoms if edge in self))
        scores = None if not bottoms or bottoms[0] in self else bottoms[0].shape
        offers = [self._guesses(edge, scores) for edge in waiting]
        if issubclass(kind, _GROUPED):
            offers = [[guess for guess in offered if not guess.paired] for offered in offers]
        refusals = []
        for guesses in itertools.islice(itertools.product(*offers), MOST_COMBINATIONS):
            chosen = dict(zip(waiting, guesses, strict=True))
            for guess in guesses:
                check_size(spec, guess.shape)
            try:
                layer = kind(spec, [chosen.get(edge, edge).shape for edge in bottoms])
            except InputError as refusal:
                refusals.append(refusal)
                continue
            for edge, guess in chosen.items():
                self.settle(edge, guess)
            return layer
        raise refusals[0]

    def settle(self, edge: Edge, guess: Guess) -> None:
        spec = self._pending.pop(edge).spec
        check_size(spec, guess.shape)
        edge.shape = guess.shape
        if guess.reason:
            cause = f"assuming {edge.name} is {shape_text(edge.shape)} ({guess.reason})."
            remedy = f"If that is wrong, adapt this flag: {shape_flag(edge.name, edge.shape)}"
            if guess.alternative:
                remedy = f"For 3-D clips, pass {shape_flag(edge.name, guess.alternative)}. {remedy}"
            self.notes.append(Problem(Kind.ASSUMPTION, cause, remedy, spec.place))

    def likeliest(self, edge: Edge) -> Shape:
        """The shape that a blob has or will probably get; empty if there is no guess yet."""
        if edge not in self:
            return edge.shape
        return next((guess.shape for guess in self._pending[edge].guesses), ())

    def settle_unread(self) -> None:
        for edge in list(self._pending):
            self.settle(edge, self._guesses(edge, None)[0])

    def abandon(self, bottoms: list[Edge]) -> list[Edge]:
        """After a refusal, settle on the shapes that it speaks of.

        Inputs with no guess at all are lost, with their labels, so that they are reported once.
        """
        scores = None if not bottoms or bottoms[0] in self else bottoms[0].shape
        lost: list[Edge] = []
        for edge in bottoms:
            if edge not in self:
                continue
            tops = self._pending[edge].tops
            try:
                self.settle(edge, self._guesses(edge, scores)[0])
            except InputError:
                lost += [edge, *(top for top in tops if top in self)]
                for top in tops:
                    self._pending.pop(top, None)
        return lost

    def _guesses(self, edge: Edge, scores: Shape | None) -> list[Guess]:
        pending, image = self._pending[edge], None
        if pending.top and pending.image in self:
            image = self._guesses(pending.image, None)[0].shape
        elif pending.top:
            image = pending.image.shape
        if guesses := pending.guesses + label_guesses(image, scores):
            return guesses
        raise self._shapes.no_clue(pending.spec, pending.top)


def shape_flag(blob: str, shape: Shape) -> str:
    return f"-shape {blob}={','.join(map(str, shape))}"
