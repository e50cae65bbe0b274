"""Whatever in a file says that a data set's images have not kept their usual size.

It is too vague to take a size from: `112x96` may put either side first, and `mnist_100` may count
images. But it is enough to make layertime ask, since InnerProduct accepts any size.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator

from layertime.spec.prototxt.parser import Field
from layertime.spec.prototxt.tokens import Token

_PLAUSIBLE_SIDES = range(14, 1025)  # smaller numbers are versions and kernels, larger ones counts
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
    """For any other text, in which only a pair such as `64x64` is surely a size."""
    return _is_another((int(n) for pair in _PAIR.findall(text.lower()) for n in pair), side)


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
