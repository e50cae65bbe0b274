"""What runs in the place of the calls that PyTorch's exporter writes wrongly, or in pieces."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from onnxscript import ir, opset21
from torch import Tensor
from torch.nn import functional


def _batch_norm(x: Tensor, mean: Tensor | None, variance: Any, *rest: Any, **named: Any) -> Tensor:
    """Without running statistics, it would become a dozen layers."""
    if mean is None:
        mean, variance = x.new_zeros(x.shape[1]), x.new_ones(x.shape[1])
    return functional.batch_norm(x, mean, variance, *rest, **named)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """The exporter's takes only four axes, and makes NaN where a query may see no key."""
    if enable_gqa:
        key, value = (x.repeat_interleave(query.size(-3) // x.size(-3), -3) for x in (key, value))
    scores = query * (query.size(-1) ** -0.5 if scale is None else scale) @ key.transpose(-1, -2)
    if is_causal:
        attn_mask = scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril()
    if attn_mask is None:
        return functional.dropout(scores.softmax(-1), dropout_p) @ value
    if attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, -torch.inf).to(scores.dtype)
    sees_a_key = attn_mask.detach().amax(-1, keepdim=True) > -torch.inf  # or else it gets zeros
    shares = (scores + attn_mask.where(sees_a_key, 0)).softmax(-1)
    return (functional.dropout(shares, dropout_p) @ value) * sees_a_key


def _cross_entropy(scores: Tensor, target: Tensor, **settings: Any) -> Tensor:
    """The exporter's ignores `label_smoothing`, and takes no probabilities for a target."""
    return _nll_loss(scores.log_softmax(min(1, scores.ndim - 1)), target, **settings)


def _nll_loss(log_p: Tensor, target: Tensor, weight: Tensor | None, **settings: Any) -> Tensor:
    axis, reduction = min(1, log_p.ndim - 1), settings["reduction"]
    if (old := (settings["size_average"], settings["reduce"])) != (None, None):
        reduction = torch.nn._reduction.legacy_get_string(*old)
    if weight is not None:
        log_p = log_p * weight.view(-1, *[1] * (log_p.ndim - axis - 1))
    if target.is_floating_point():
        losses, counted = -(log_p * target).sum(axis), None
    else:
        counted = target != settings["ignore_index"]
        target = target.where(counted, 0)
        losses = -log_p.gather(axis, target.unsqueeze(axis)).squeeze(axis)
    if smoothing := settings.get("label_smoothing"):
        losses = (1 - smoothing) * losses - smoothing * log_p.mean(axis)
    if counted is None:
        total: Tensor | int = losses.numel()
    else:
        counted = counted.to(losses.dtype)
        losses = losses * counted
        total = (counted if weight is None else counted * weight[target]).sum()
    return losses if reduction == "none" else losses.sum() / (total if reduction == "mean" else 1)


def _bernoulli(like: Any, p: float) -> Any:
    """The masks of channel dropout and of stochastic depth are a dropout of ones."""
    op: Any = opset21  # whose annotations are for scripts, not for tracing
    ones = op.Expand(op.Constant(value_float=1.0), op.Shape(like))
    kept, _ = op.Dropout(ones, op.Constant(value_float=1.0 - p), op.Constant(value=ir.tensor(True)))
    return op.CastLike(op.Mul(kept, op.Constant(value_float=float(p))), like)


IN_PYTORCH: dict[Callable[..., Any], Callable[..., Any]] = {
    functional.batch_norm: _batch_norm,
    functional.cross_entropy: _cross_entropy,
    functional.nll_loss: _nll_loss,
    functional.scaled_dot_product_attention: _attention,
}
IN_ONNX: dict[Callable[..., Any], Callable[..., Any]] = {torch.ops.aten.bernoulli.p: _bernoulli}
