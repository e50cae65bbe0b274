"""What a data layer's settings and names reveal about the images that it would deliver.

Some clues only say that a data set's images have not kept their usual size. They are too vague to
take a size from: `112x96` may put either side first, and `mnist_100` may count images. But they are
enough to make layertime ask, since InnerProduct accepts any size.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from layertime.layers.base import Shape
from layertime.readers.prototxt.parser import Field, Token
from layertime.spec.netspec import LayerSpec
from layertime.spec.schema import DATA_BLOCKS

_PLAUSIBLE_SIDES = range(14, 1025)  # smaller numbers are versions and kernels, larger ones counts
# Sides of images that are no depth of a well-known net, as 20, 56 and 110 are.
_USUAL_SIDES = {48, 64, 96, 112, 128, 160, 192, 224, 227, 256, 299, 320, 384, 448, 512}
_PAIR = re.compile(r"(?<!\d)(\d{1,4}) ?[x×*] ?(\d{1,4})(?!\d)")
_NUMBER = re.compile(r"(?<!\d)(\d{1,4})(?!\d|k(?![a-z]))")  # 60k counts images
_ALTERED = re.compile(
    r"clutter|translat|resiz|scaled|(up|down)sampl|(?<![a-z])(pad|crop|multi(?!task|label)|moving)"
)
_SIZE_FIELD = re.compile(r"height|width|(?<!batch_)(?<!batch)size|(^|_)(side|shape|dim|[hw])$")


def name_disagrees(name: str, side: int, class_counts: Collection[int]) -> bool:
    """For the name of the data itself, such as `mnist_64` or `padded_cifar100`."""
    name = name.lower()
    numbers = [n for n in map(int, _NUMBER.findall(name)) if n not in class_counts]
    return bool(_ALTERED.search(name)) or _is_another(numbers, side)


def text_disagrees(text: str, side: int) -> bool:
    """For any other text, in which a size is a pair such as `40x40`, or a usual side."""
    text = _HOME.sub("", text).lower()
    sides = [int(n) for pair in _PAIR.findall(text) for n in pair]
    return _is_another([*sides, *_USUAL_SIDES.intersection(map(int, _NUMBER.findall(text)))], side)


def fields_disagree(fields: Iterable[Field], side: int) -> bool:
    """For a data layer as it is written, with the fields of forks and of Python layers."""
    for name, token in _leaves(fields):
        if token.kind == "string" and text_disagrees(token.text, side):
            return True
        is_size = _SIZE_FIELD.search(name) and token.kind == "number"
        if is_size and _is_another(map(int, _NUMBER.findall(token.text)), side):
            return True
    return False


def _is_another(numbers: Iterable[int], side: int) -> bool:
    return any(number != side and number in _PLAUSIBLE_SIDES for number in numbers)


def _leaves(fields: Iterable[Field]) -> Iterator[tuple[str, Token]]:
    for name, value, _ in fields:
        if isinstance(value, Token):
            yield name, value
        else:
            yield from _leaves(value)


_BLOCKS = (*DATA_BLOCKS, "other_data_param")
_SIZE_FIELDS = (
    ("crop_size", "crop_size"),
    ("crop_h", "crop_w"),
    ("crop_height", "crop_width"),
)
_DATA_SETS = {"mnist": (1, 28, 28), "cifar": (3, 32, 32), "svhn": (3, 32, 32)}
_CLASSES = {"mnist": (10,), "cifar": (10, 20, 100), "svhn": (10, 11)}
_UNSIZED_DATA_SETS = (
    "imagenet",
    "tinyimagenet",
    "ilsvrc",
    "places",
    "pascal",
    "voc20",
    "coco",
    "mscoco",
)
_HOME = re.compile(r"/(home|Users)/[^/]+")  # a person's name says nothing of the data
_GREY = re.compile(r"(?<![a-z])gr[ae]y(scale)?(?![a-z])")
_COLOUR = re.compile(r"(?<![a-z])(rgb|colou?r(ed)?)(?![a-z])")
_MOST_CHANNELS_A_FRAME = 4


class Guess(NamedTuple):
    """A shape that an input may have, and why; no reason means that it was stated."""

    shape: Shape
    reason: str = ""
    paired: bool = False  # two images in one, which only a reader that needs them can justify
    alternative: Shape = ()  # the same clips with an axis for their frames


class Clues:
    """`classes` is how many the net tells apart, if that is known.

    `namesakes` are the layers that make the same blob in any phase or stage.
    """

    def __init__(
        self,
        spec: LayerSpec,
        net_name: str,
        classes: int | None = None,
        namesakes: Sequence[LayerSpec] = (),
    ) -> None:
        self._namesakes = namesakes
        self._spec, self._net_name, self._classes = spec, net_name, classes
        self._blocks = [spec.fields[name] for name in _BLOCKS if name in spec.fields]
        self._transform = spec.fields["transform_param"]

    def written(self, name: str, otherwise: Any = None) -> Any:
        """A setting's value, in whichever of the layer's blocks has it."""
        return next((block[name] for block in self._blocks if name in block), otherwise)

    def guesses(self, volumes: bool) -> list[Guess]:
        """The likeliest first. `volumes` says that a later layer needs five axes."""
        size, clue = self._stated_size()
        data_set = self._data_set(size)
        if not size and data_set and self._has_usual_size(data_set):
            size, clue = _DATA_SETS[data_set][1:], f'the name "{data_set}"'
        is_video = self.written("new_length") is not None or "video_data_param" in self._spec.fields
        if not size or (volumes and not is_video):
            return []
        channels, why = self._frame_channels() if is_video else self._image_channels(data_set)
        if not channels:
            return []
        reason, batch = f"size from {clue}; {why}", self._batch()
        if batch is None:
            batch, reason = 1, f"{reason}; no batch_size given"
        if not is_video:
            pairs = f"{reason}, in pairs to fit the next layer"
            return [
                Guess((batch, channels, *size), reason),
                Guess((batch, 2 * channels, *size), pairs, paired=True),
            ]
        frames = self._frames()
        clips = Guess((batch, channels, frames, *size), f"{reason}; an axis for the frames")
        stacked = (batch, channels * frames, *size)
        if volumes:
            return [clips]
        return [Guess(stacked, f"{reason}; stacked frames", alternative=clips.shape), clips]

    def _batch(self) -> int | None:
        default = 1 if "image_data_param" in self._spec.fields else None
        batch: int | None = self.written("batch_size", default)
        return batch

    def _frames(self) -> int:
        frames: int = self.written("new_length", 1) * self.written("num_segments", 1)
        return frames

    def _stated_size(self) -> tuple[Shape, str]:
        """Height and width, and where they stand. A crop comes after any resizing, so it wins."""
        sizes = {}
        for height, width in _SIZE_FIELDS:
            clue = height if height == width else f"{height} and {width}"
            sizes[clue] = (self.written(height), self.written(width))
        for resize in self._transform["resize_param"][:1]:
            sizes["resize_param"] = (resize["height"], resize["width"])
        sizes["new_height and new_width"] = (self.written("new_height"), self.written("new_width"))
        return next(((size, clue) for clue, size in sizes.items() if all(size)), ((), ""))

    def _source(self) -> tuple[str, str]:
        """Its folder and its name."""
        source = _HOME.sub("", self.written("source", "").replace("\\", "/"))
        folder, _, name = source.rstrip("/").rpartition("/")
        return folder, name

    def _has_usual_size(self, data_set: str) -> bool:
        """Whether nothing in the file says otherwise."""
        _, side, _ = _DATA_SETS[data_set]
        folder, name = self._source()
        names = [name, *(part for part in folder.split("/") if data_set in part.lower())]
        # Caffe demands that a mean has the size of the stored images.
        written = _leaves(self._spec.fields.written)
        means = [token.text.rpartition("/")[2] for key, token in written if key == "mean_file"]
        return not (
            any(name_disagrees(each, side, _CLASSES[data_set]) for each in names + means)
            or any(_data_set_in(mean) in _UNSIZED_DATA_SETS for mean in means)
            or text_disagrees(self._net_name, side)
            or fields_disagree(self._spec.fields.written, side)
            or any(Clues(other, "")._rules_out(side) for other in self._namesakes)
        )

    def _rules_out(self, side: int) -> bool:
        """Whether this layer shows that the stored images have another size. A crop may be less."""
        shapes = self._spec.fields["input_param"]["shape"][:1]
        stated = [length for shape in shapes for length in shape["dim"][2:]]
        size, _ = self._stated_size()
        return any(length != side for length in stated) or max(size, default=0) > side

    def _data_set(self, size: Shape) -> str:
        """The one that the source is named after; or else a weaker clue, if nothing disagrees.

        People copy a net, and keep its name and its folder, but they have to change its source.
        """
        folder, name = self._source()
        if found := _data_set_in(name):
            return found if found in _DATA_SETS else ""
        found = next(filter(None, map(_data_set_in, (folder, self._spec.name, self._net_name))), "")
        if found not in _DATA_SETS or self._classes not in (None, *_CLASSES[found]):
            return ""
        channels, side, _ = _DATA_SETS[found]
        stated, _ = self._stated_channels()
        return found if stated in (0, channels) and max(size, default=0) <= side else ""

    def _stated_channels(self) -> tuple[int, str]:
        """0 if the settings do not say."""
        means = len(self.written("mean_value", []))
        if self._is_grey():
            return 1, "grey images"
        if means > 1:
            return means, "one channel for each mean_value"
        reads_files = "image_data_param" in self._spec.fields  # in colour, unless told otherwise
        if reads_files or self.written("force_color") or self.written("is_color"):
            return 3, "colour images"
        return 0, ""

    def _is_grey(self) -> bool:
        asks_for_grey = self.written("force_gray") or self.written("grayscale")
        return bool(asks_for_grey or not self.written("is_color", True))

    def _image_channels(self, data_set: str) -> tuple[int, str]:
        stated, why = self._stated_channels()
        if stated:
            return stated, why
        name = self._source()[1].lower()
        if found := _GREY.search(name) or _COLOUR.search(name):
            return 1 if found.re is _GREY else 3, f'channels from the name "{found[0]}"'
        if data_set:
            return _DATA_SETS[data_set][0], f"channels as in {data_set}"
        return 3, "colour images"

    def _frame_channels(self) -> tuple[int, str]:
        """0 for frames of a kind that only a fork knows."""
        flow, modality = (2, "optical flow, 2 channels a frame"), self.written("modality")
        if modality == "FLOW" or (modality is None and self.written("is_flow")):
            return flow
        if self._is_grey():
            return 1, "grey frames"
        if modality == "RGB":
            return 3, "colour frames"
        # A file lists its means for one frame, or for all of them.
        means, frames = len(self.written("mean_value", [])), self._frames()
        if 1 < means <= _MOST_CHANNELS_A_FRAME:
            return means, "one channel a frame for each mean_value"
        if means > 1 and frames and means % frames == 0:
            return means // frames, "one mean_value for each channel of each frame"
        if any("modality" in block.ignored for block in self._blocks):
            return 0, ""
        # Only TSN's fork has segments, and flow is its default.
        return flow if self.written("num_segments") else (3, "colour frames")


def _data_set_in(name: str) -> str:
    """Of several, the last: in a path, that is the one nearest the data."""
    name = name.lower()
    found = [known for known in _DATA_SETS if known in name]  # also emnist and fashionmnist
    found += [known for known in _UNSIZED_DATA_SETS if re.search(rf"(?<![a-z]){known}", name)]
    return max(found, key=name.rindex, default="")
