"""Layers that are several matrix products of their bottoms: Einsum and Attention."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from itertools import compress
from typing import Any

from layertime.layers.base import (
    MANY,
    Array,
    Arrays,
    Shape,
    Strict,
    Tensors,
    Values,
    count_values,
    labels,
)
from layertime.layers.broadcasting import RULE, broadcast_shape, summed_to
from layertime.layers.work import DATA_GRADIENT, FORWARD, Gemm, Wanted, Work, multiplying

_TERM = r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*"
_EQUATION = re.compile(rf"{_TERM}(,{_TERM})*(->{_TERM})?")
Product = tuple[str, str, str]  # the letters of two factors' axes, and of the result's


class Einsum(Strict):
    """Each bottom is first summed over the letters that only it has. Then they are multiplied in.

    That goes from left to right, and each product sums over the letters that nothing later needs.
    """

    types = ("Einsum",)
    block = "einsum_param"
    settings = "equation:string"
    bottom_count = (1, MANY)
    reads_bottoms = True

    def setup(self) -> list[Shape]:
        terms, self.result = self._read_equation()
        self.sizes: dict[str, int] = {}
        for bottom, term in enumerate(terms):
            for letter, length in zip(term, self.bottoms[bottom], strict=True):
                known = self.sizes.get(letter, 1)
                if length != known and 1 not in (length, known):
                    raise self.error(f"{self.describe(bottom)} does not fit the other bottoms.")
                self.sizes[letter] = max(length, known)
        # An axis that broadcasts has no letter.
        self.terms = [
            "".join(name if self.sizes[name] == n else "." for name, n in zip(*pair, strict=True))
            for pair in zip(terms, self.bottoms, strict=True)
        ]
        last = {name: index for index, term in enumerate(self.terms) for name in term}
        last |= dict.fromkeys(self.result, len(terms))
        self.factors: list[str] = []
        self.products: list[Product] = []
        held = ""
        for index, term in enumerate(self.terms):
            factor = "".join(name for name in _distinct(term) if name in held or last[name] > index)
            made = "".join(name for name in _distinct(held + factor) if last[name] > index)
            self.factors.append(factor)
            self.products += [(held, factor, made)] if index else []
            held = made
        self.made = held
        repeated = {name for term in self.terms for name in term if term.count(name) > 1}
        self.axis_names = [*self.terms, "".join("." if n in repeated else n for n in self.result)]
        self.saved_elements = sum(self._count(a) + self._count(b) for a, b, _ in self.products)
        return [self._shape(self.result)]

    def _read_equation(self) -> tuple[list[str], str]:
        """The axes that `...` stands for get letters that no equation has."""
        equation = "".join(self.config["equation"].split())
        written, arrow, result = equation.partition("->")
        terms = written.split(",")
        if not _EQUATION.fullmatch(equation) or len(terms) != len(self.bottoms):
            remedy = 'Give a term for each bottom, as in "ij,jk->ik".'
            raise self.bad_setting("its equation cannot be read.", "equation", remedy=remedy)
        spare = "".join(chr(ord("À") + axis) for axis in range(max(map(len, self.bottoms))))
        for bottom, term in enumerate(terms):
            unnamed = len(self.bottoms[bottom]) - len(term.replace("...", ""))
            if unnamed < 0 or (unnamed and "..." not in term):
                raise self.error(f"{self.describe(bottom)} does not have the axes {term}.")
            terms[bottom] = term.replace("...", spare[:unnamed][::-1])
        letters = "".join(terms)
        if not arrow:
            result = "..." + "".join(sorted(n for n in set(written) if letters.count(n) == 1))
        result = result.replace("...", "".join(name for name in spare[::-1] if name in letters))
        if result != _distinct(result) or not set(result) <= set(letters):
            remedy = "Use each at most once, and only those that a bottom has."
            raise self.bad_setting("its result has wrong letters.", "equation", remedy=remedy)
        return terms, result

    def _shape(self, letters: str) -> Shape:
        return tuple(self.sizes[letter] for letter in letters)

    def _count(self, letters: str) -> int:
        return math.prod(self._shape(letters))

    def _backward_products(self, wanted: Wanted) -> Iterator[tuple[int, Product, bool]]:
        """Each with the bottom that forward multiplied in, and whether it is for that bottom."""
        first = wanted.bottoms.index(True) if wanted.data else len(self.bottoms)
        for bottom, (held, factor, made) in reversed(list(enumerate(self.products, 1))):
            if wanted.bottoms[bottom]:
                yield bottom, (held, made, factor), True
            if first < bottom:
                yield bottom, (made, factor, held), False

    def _work(self, products: dict[str, Product], values: int, sums: int = 0) -> Work:
        """As in other layers, only the matrix products count, if there are any."""
        gemms, flops = [], sums
        for purpose, product in products.items():
            stack, rows, depth, columns = map(self._count, _roles(*product))
            flops += stack * rows * columns
            gemms += [Gemm(purpose, rows, columns, depth, stack)] if depth > 1 else []
        return multiplying(gemms, values) if gemms else Work(flops, values)

    def forward_gemms(self) -> list[Gemm]:
        return list(self.forward_work().gemms)

    def forward_work(self) -> Work:
        read = [self._count(_distinct(term)) for term in self.terms]
        sums = sum(n for n, left in zip(read, self.factors, strict=True) if n > self._count(left))
        products = {f"{FORWARD}, input {n}": each for n, each in enumerate(self.products, 2)}
        return self._work(products, sum(read) + count_values(self.tops), sums)

    def backward_work(self, wanted: Wanted) -> Work:
        written = list(compress(self.bottoms, wanted.bottoms))
        read = compress(self.bottoms, (len(written) > own for own in wanted.bottoms))
        products = {
            f"{DATA_GRADIENT}, {'' if is_own else 'before '}input {bottom + 1}": product
            for bottom, product, is_own in self._backward_products(wanted)
        }
        return self._work(products, count_values([*self.tops, *written, *read]))

    def _by_letter(self, xp: Any, array: Array, bottom: int) -> Array:
        """A view with the factor's axes last. A repeated letter steps along its diagonal."""
        term, factor = self.terms[bottom], self.factors[bottom]
        letters = "".join(name for name in _distinct(term) if name not in factor) + factor
        steps = [sum(compress(array.strides, (name == n for name in term))) for n in letters]
        return xp.lib.stride_tricks.as_strided(array, self._shape(letters), tuple(steps))

    def _multiply(self, xp: Any, a: Array, b: Array, product: Product) -> Array:
        stack, rows, depth, columns = _roles(*product)
        a = _ordered(a, product[0], stack + rows + depth)
        b = _ordered(b, product[1], stack + depth + columns)
        a = xp.ascontiguousarray(a).reshape(self._count(stack), -1, self._count(depth))
        b = xp.ascontiguousarray(b).reshape(self._count(stack), self._count(depth), -1)
        y, letters = a * b if self._count(depth) == 1 else xp.matmul(a, b), stack + rows + columns
        return _ordered(y.reshape(self._shape(letters)), letters, product[2])

    def forward(self, t: Tensors) -> Arrays:
        factors = []
        for bottom, letters in enumerate(self.factors):
            view = self._by_letter(t.xp, t.bottoms[bottom], bottom)
            own = tuple(range(view.ndim - len(letters)))
            factors.append(view.sum(own) if own else view)
        held = factors[:1]
        for factor, product in zip(factors[1:], self.products, strict=True):
            held.append(self._multiply(t.xp, held[-1], factor, product))
        t.saved.update(factors=factors, held=held[:-1])
        return [_ordered(held[-1], self.made, self.result)]

    def backward(self, t: Tensors) -> Arrays:
        wanted = Wanted(tuple(diff is not None for diff in t.bottom_diffs))
        dfactors = {0: _ordered(t.dy, self.result, self.made)}  # 0 stands for all that is held
        for bottom, product, is_own in self._backward_products(wanted):
            held, factor = t.saved["held"][bottom - 1], t.saved["factors"][bottom]
            if is_own:
                dfactors[bottom] = self._multiply(t.xp, held, dfactors[0], product)
            else:
                dfactors[0] = self._multiply(t.xp, dfactors[0], factor, product)
        gradients: list[Array] = [None] * len(self.bottoms)
        for bottom in compress(range(len(gradients)), wanted.bottoms):
            gradients[bottom] = t.xp.zeros(self.bottoms[bottom], t.dy.dtype)
            self._by_letter(t.xp, gradients[bottom], bottom)[...] = dfactors[bottom]
        return gradients

    def temporary_elements(self) -> int:
        return super().temporary_elements() + 3 * self.saved_elements


def _distinct(letters: str) -> str:
    return "".join(dict.fromkeys(letters.replace(".", "")))


def _ordered(array: Array, letters: str, wanted: str) -> Array:
    return array.transpose([letters.index(letter) for letter in wanted])


def _roles(a: str, b: str, y: str) -> tuple[str, str, str, str]:
    """As a stack of matrix products: the letters of the stack, the rows, the depth, the columns."""
    return (
        "".join(name for name in y if name in a and name in b),
        "".join(name for name in y if name not in b),
        "".join(name for name in a if name not in y),
        "".join(name for name in y if name not in a),
    )


class Attention(Strict):
    """softmax(scale · Q Kᵀ + mask) V for each head. A query that may see no key gets zeros.

    Q, K and V are N × heads × length × depth, or N × length × (heads · depth). After them may come
    a mask, and how many keys of each sequence are no padding. A second top shows the scores.
    """

    types = ("Attention",)
    block = "attention_param"
    settings = """heads:uint key_heads:uint scale:float softcap:float=0 mask:MaskKind
        key_counts:bool past_length:uint=0 sees_before:uint sees_after:uint scores:ScoreStage"""
    bottom_count, top_count = (3, 5), (1, 2)
    reads_bottoms = True
    functions = ("exp",)

    def setup(self) -> list[Shape]:
        self.mask, self.softcap = self.config["mask"], self.config["softcap"]
        count = 3 + (self.mask != "NONE") + self.config["key_counts"]
        self._check_count("bottom", len(self.bottoms), count, count)
        self.by_head = q, k, v = [self._shape_by_head(bottom) for bottom in range(3)]
        self.batch, heads, queries, self.depth = q
        self.groups, self.keys, self.value_depth = k[1], k[2], v[3]
        if (k[0], k[3]) != (self.batch, self.depth) or k[:3] != v[:3] or heads % self.groups:
            cause = f"{self.describe(0)}, {self.describe(1)} and {self.describe(2)} do not match."
            raise self.error(cause, remedy="Check their batches, heads, lengths and depths.")
        self.rows = heads // self.groups * queries  # the heads that share keys make one product
        self.scores = (self.batch, heads, queries, self.keys)
        if self.mask != "NONE" and broadcast_shape(self.bottoms[3], self.scores) != self.scores:
            raise self.error(f"{self.describe(3)} does not fit the scores.", remedy=RULE)
        if self.config["key_counts"]:
            self.require_shape(count - 1, (self.batch,))
            self.places_named = self.keys
        self.scale = self.config.get("scale", self.depth**-0.5)
        self.saved_elements = (2 if self.softcap else 1) * math.prod(self.scores)
        y = (*q[:3], v[3]) if len(self.bottoms[0]) == 4 else (self.batch, queries, heads * v[3])
        tops = [y, self.scores][: len(self.spec.tops)]
        self.axis_names = ["n".ljust(len(shape), ".") for shape in self.bottoms + tops]
        if self.mask != "NONE":
            self.axis_names[3] = "n..."[4 - len(self.bottoms[3]) :]
        return tops

    def _shape_by_head(self, bottom: int) -> Shape:
        shape = self.bottoms[bottom]
        if len(shape) == 4:
            return shape
        heads = self.positive("key_heads" if bottom and "key_heads" in self.config else "heads")
        if len(shape) != 3 or shape[2] % heads:
            raise self.error(f"{self.describe(bottom)} cannot be parted into {heads} heads.")
        return (shape[0], heads, shape[1], shape[2] // heads)

    def passes_gradient(self, bottom: int) -> bool:
        return bottom < 3 or (bottom == 3 and self.mask == "ADDED")

    def accepts(self, bottom: int) -> Values | None:
        if self.passes_gradient(bottom):
            return None
        is_mask = bottom == 3 and self.mask == "BOOLEAN"
        return labels(2) if is_mask else Values(1, self.keys + 1, whole=True)

    def forward_gemms(self) -> list[Gemm]:
        count = self.batch * self.groups
        return [
            Gemm(f"{FORWARD}, scores", self.rows, self.keys, self.depth, count),
            Gemm(f"{FORWARD}, values", self.rows, self.value_depth, self.keys, count),
        ]

    def backward_gemms(self, wanted: Wanted) -> list[Gemm]:
        q, k, v, *mask = wanted.bottoms
        count = self.batch * self.groups
        gemms = [
            Gemm(f"{DATA_GRADIENT}, values", self.keys, self.value_depth, self.rows, count),
            Gemm(f"{DATA_GRADIENT}, scores", self.rows, self.keys, self.value_depth, count),
            Gemm(f"{DATA_GRADIENT}, queries", self.rows, self.depth, self.keys, count),
            Gemm(f"{DATA_GRADIENT}, keys", self.keys, self.depth, self.rows, count),
        ]
        return list(compress(gemms, (v, q or k or any(mask), q, k)))

    def _grouped(self, t: Tensors, blob: Array, bottom: int) -> Array:
        """One matrix for each sequence and each head of the keys."""
        if blob.ndim == 3:
            blob = blob.reshape(*blob.shape[:2], self.by_head[bottom][1], -1).swapaxes(1, 2)
        return t.xp.ascontiguousarray(blob).reshape(self.batch, self.groups, -1, blob.shape[-1])

    def _ungrouped(self, matrices: Array, bottom: int) -> Array:
        heads = matrices.reshape(*self.by_head[bottom][:3], -1)
        return heads if len(self.bottoms[bottom]) == 4 else heads.swapaxes(1, 2)

    def _visible(self, t: Tensors) -> Iterator[Array]:
        """The conditions on which a query sees a key."""
        keys, queries = t.xp.arange(self.keys), t.xp.arange(self.scores[2])[:, None]
        first = self.config["past_length"]
        if self.mask == "BOOLEAN":
            yield t.bottoms[3] != 0
        if self.config["key_counts"]:
            counts = t.bottoms[-1].reshape(-1, 1, 1, 1)
            first = counts - len(queries)
            yield keys < counts
        if "sees_before" in self.config:
            yield keys >= first + queries - self.config["sees_before"]
        if "sees_after" in self.config:
            yield keys <= first + queries + self.config["sees_after"]

    def forward(self, t: Tensors) -> Arrays:
        xp = t.xp
        q, k, v = (self._grouped(t, t.bottoms[bottom], bottom) for bottom in range(3))
        product = xp.matmul(q * self.scale, k.swapaxes(2, 3)).reshape(self.scores)
        capped = self.softcap * xp.tanh(product / self.softcap) if self.softcap else product
        masked = capped + t.bottoms[3] if self.mask == "ADDED" else capped
        for condition in self._visible(t):
            masked = xp.where(condition, masked, masked.dtype.type(-math.inf))
        most = masked.max(-1, keepdims=True)
        is_blind = most == -math.inf
        weights = xp.exp(masked - xp.where(is_blind, xp.zeros_like(most), most))
        weights /= weights.sum(-1, keepdims=True) + is_blind
        t.saved.update(weights=weights, capped=capped if self.softcap else None)
        y = xp.matmul(weights.reshape(*q.shape[:3], -1), v)
        stages = {"PRODUCT": product, "CAPPED": capped, "MASKED": masked, "WEIGHTS": weights}
        return [self._ungrouped(y, 0), stages[self.config["scores"]]]

    def backward(self, t: Tensors) -> Arrays:
        xp, weights = t.xp, t.saved["weights"]
        q, k, v = (self._grouped(t, t.bottoms[bottom], bottom) for bottom in range(3))
        dy, matrices = self._grouped(t, t.dy, 0), (*q.shape[:3], self.keys)
        wants_q, wants_k, wants_v, *wants_mask = (diff is not None for diff in t.bottom_diffs)
        dq = dk = dv = dmask = None

        def with_top(stage: str, gradient: Array) -> Array:
            is_shown = len(self.tops) > 1 and stage == self.config["scores"]
            return gradient + t.top_diffs[1] if is_shown else gradient

        if wants_v:
            dv = self._ungrouped(xp.matmul(weights.reshape(matrices).swapaxes(2, 3), dy), 2)
        if not (wants_q or wants_k or any(wants_mask)):
            return [dq, dk, dv]
        d = with_top("WEIGHTS", xp.matmul(dy, v.swapaxes(2, 3)).reshape(self.scores))
        d = with_top("MASKED", weights * (d - (d * weights).sum(-1, keepdims=True)))
        if len(self.tops) > 1 and self.config["scores"] == "MASKED":
            d = math.prod(self._visible(t), start=d)
        if any(wants_mask):
            dmask = summed_to(d, self.bottoms[3])
        d = with_top("CAPPED", d)
        if self.softcap:
            d = d * (1 - (t.saved["capped"] / self.softcap) ** 2)
        d = with_top("PRODUCT", d).reshape(matrices)
        if wants_q:
            dq = self._ungrouped(xp.matmul(d, k) * self.scale, 0)
        if wants_k:
            dk = self._ungrouped(xp.matmul(d.swapaxes(2, 3), q) * self.scale, 1)
        return [dq, dk, dv, dmask]

    def temporary_elements(self) -> int:
        return super().temporary_elements() + 5 * math.prod(self.scores)
