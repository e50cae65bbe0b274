"""Works out what a data layer would deliver, without opening its data."""

from __future__ import annotations

from layertime.errors import InputError, Kind
from layertime.graph.input_clues import Clues, Guess
from layertime.layers.base import Shape, find_type
from layertime.layers.sliding import KERNEL, PAD, STRIDE, Sliding, written_values
from layertime.options import NetOptions
from layertime.spec.batching import with_length
from layertime.spec.netspec import LayerSpec, NetSpec, layer_spec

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
