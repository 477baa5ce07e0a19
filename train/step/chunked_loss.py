"""The output head and the loss, fused and run in chunks so that no full-length logits exist.

With target p and draft q, acceptance is alpha = sum(min(p, q)), where p is not renormalised on the draft
vocabulary. `lk_likelihood` is -log(alpha); `lk_hybrid` is mix * KL + (1 - mix) * (1 - alpha).
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from eagle3_mla.model.kernels.linear import linear, weight_gradient
from eagle3_mla.model.ttt.teacher import Labels, Teacher
from eagle3_mla.train.step.sampled_vocabulary import VocabularySample

# Logits in one chunk. A CPU is fastest while they stay near its cache; a GPU wants large products.
CHUNK_LOGITS = {"cpu": 1 << 22, "cuda": 1 << 28}
STATISTICS = ("loss", "accuracy", "alpha", "labels")


@dataclass(frozen=True)
class Objective:
    loss: str = "kl"
    outside_vocabulary: str = "renormalize"
    compile: bool = False

    @property
    def needs_whole_vocabulary(self) -> bool:
        return self.loss != "kl" or self.outside_vocabulary != "renormalize"


def head_loss(
    objective: Objective,
    teacher: Teacher,
    outputs: Tensor,
    lm_head: Tensor,
    final: Tensor,
    weights: Tensor,
    scales: Tensor,
    mix: Tensor,
    sample: VocabularySample | None = None,
) -> tuple[Tensor, Tensor]:
    """The sum over labels of `weights` [steps, labels] x `scales` [steps] x loss, and sums to report.

    `outputs` is [steps, labels, hidden] and `mix` [steps]. The sums are [STATISTICS, steps], weighted by
    `weights` alone. Accuracy is judged on the draft vocabulary, or its `sample`; alpha is computed only
    for the LK losses.
    """
    lm_head = lm_head[sample.ids] if sample else lm_head
    with torch.autocast(outputs.device.type, enabled=False):
        return _HeadLoss.apply(outputs, lm_head, objective, teacher, final, weights, scales, mix, sample)


class _HeadLoss(torch.autograd.Function):
    """The gradients are computed with the loss, while each chunk's logits are at hand."""

    @staticmethod
    def forward(
        ctx: Any,
        outputs: Tensor,
        lm_head: Tensor,
        objective: Objective,
        teacher: Teacher,
        final: Tensor,
        weights: Tensor,
        scales: Tensor,
        mix: Tensor,
        sample: VocabularySample | None,
    ) -> tuple[Tensor, Tensor]:
        dtype, steps = teacher.inside.dtype, len(outputs)
        matrix = lm_head.to(dtype)
        grad_outputs = torch.empty_like(outputs)
        grad_matrix = None
        sums = weights.new_zeros(len(STATISTICS), steps)
        divergence: Callable[..., Any] = _compiled_divergence() if objective.compile else _divergence
        size = max(CHUNK_LOGITS.get(outputs.device.type, 1 << 24) // (steps * len(matrix)), 16)
        labels_of = (
            teacher.on_sample(sample.ids, sample.offsets)
            if sample
            else partial(teacher, whole_vocabulary=objective.needs_whole_vocabulary)
        )
        for start in range(0, len(final), size):
            chunk = slice(start, start + size)
            labels = labels_of(final[chunk])
            inputs = outputs[:, chunk].to(dtype).contiguous()
            logits, offsets = linear(inputs, matrix), sample and sample.offsets
            values, grad_logits = divergence(objective.loss, logits, labels, mix[:, None], offsets)
            kept = weights[:, chunk] * _outside_weight(objective, labels)
            sums += torch.stack([values[0] * kept, *(values[1:] * weights[:, chunk]), weights[:, chunk]]).sum(
                -1
            )
            # Each row's weight is applied on the narrow side of the products.
            row_scales = (kept * scales[:, None])[..., None]
            grad_outputs[:, chunk] = linear(grad_logits, matrix.T) * row_scales
            if ctx.needs_input_grad[1]:
                part = weight_gradient(grad_logits, (inputs * row_scales).to(dtype))
                grad_matrix = part.float() if grad_matrix is None else grad_matrix.add_(part)
        ctx.save_for_backward(grad_outputs, grad_matrix)
        ctx.mark_non_differentiable(sums)
        return (sums[0] * scales).sum(), sums

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        grad_outputs, grad_matrix = ctx.saved_tensors
        grad_matrix = None if grad_matrix is None else grad_matrix.contiguous() * grad
        return grad_outputs * grad, grad_matrix, None, None, None, None, None, None, None


def _outside_weight(objective: Objective, labels: Labels) -> Tensor | float:
    if objective.outside_vocabulary == "renormalize":
        return 1.0
    weight = labels.best_is_inside if objective.outside_vocabulary == "drop" else labels.mass
    assert weight is not None
    return weight


def _divergence(
    loss: str, logits: Tensor, labels: Labels, mix: Tensor, offsets: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Each row's loss, hit and alpha, [3, steps, rows], and its gradient. In float32, and in place.

    `offsets` are those of a sampled vocabulary, which the labels have already.
    """
    log_p = labels.log_probabilities
    p, log_q = log_p.exp(), logits.float()
    best = (log_p if offsets is None else log_p - offsets).max(-1, keepdim=True).indices
    hit = (log_q.gather(-1, best.expand(len(log_q), -1, -1))[..., 0] >= log_q.amax(-1)).float()
    torch.log_softmax(log_q if offsets is None else log_q.add_(offsets), -1, out=log_q)
    kl = (p * log_p).sum(-1) - torch.bmm(log_q.transpose(0, 1), p[..., None])[..., 0].T
    q = log_q.exp_()
    if loss == "kl":
        return torch.stack([kl, hit, torch.zeros_like(kl)]), q.sub_(p).to(logits.dtype)

    assert labels.mass is not None
    true_p = p * labels.mass[:, None]
    alpha = q.minimum(true_p).sum(-1).clamp(min=1e-20)
    below = q * (q < true_p)
    grad_alpha = below.addcmul_(q, below.sum(-1, keepdim=True), value=-1)
    if loss == "lk_likelihood":
        return torch.stack([-alpha.log(), hit, alpha]), grad_alpha.div_(-alpha[..., None]).to(logits.dtype)
    grad = q.sub_(p).mul_(mix[..., None]).addcmul_(grad_alpha, mix[..., None] - 1)
    return torch.stack([mix * kl + (1 - mix) * (1 - alpha), hit, alpha]), grad.to(logits.dtype)


@cache
def _compiled_divergence() -> Callable[..., Any]:
    return torch.compile(_divergence, dynamic=True)
