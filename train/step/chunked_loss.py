"""The output head and the loss, fused and run in chunks so that no full-length logits exist."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from eagle3_mla.model.kernels.divergence import divergence
from eagle3_mla.model.kernels.linear import compute_copy, gradient_adder, linear, zero_weight_gradient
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
    matrix = compute_copy(lm_head)
    matrix = lm_head.detach() if matrix is None else matrix
    if sample:
        matrix, lm_head = matrix[sample.ids], lm_head[sample.ids] if lm_head.requires_grad else lm_head
    with torch.autocast(outputs.device.type, enabled=False):
        inputs = matrix.to(teacher.inside.dtype), objective, teacher, final, weights, scales, mix, sample
        return _HeadLoss.apply(outputs, lm_head, *inputs)


class _HeadLoss(torch.autograd.Function):
    """The gradients are computed with the loss, while each chunk's logits are at hand.

    `matrix` is `lm_head` in the compute type. `lm_head` itself is there only to take the gradient.
    """

    @staticmethod
    def forward(
        ctx: Any,
        outputs: Tensor,
        lm_head: Tensor,
        matrix: Tensor,
        objective: Objective,
        teacher: Teacher,
        final: Tensor,
        weights: Tensor,
        scales: Tensor,
        mix: Tensor,
        sample: VocabularySample | None,
    ) -> tuple[Tensor, Tensor]:
        dtype, steps = matrix.dtype, len(outputs)
        grad_outputs = torch.empty_like(outputs)
        grad_matrix = zero_weight_gradient(lm_head) if ctx.needs_input_grad[1] else None
        sums = weights.new_zeros(len(STATISTICS), steps)
        size = max(CHUNK_LOGITS.get(outputs.device.type, 1 << 24) // (steps * len(matrix)), 16)
        sampled_rows, offsets = (teacher.inside[sample.ids], sample.offsets) if sample else (None, None)
        for start in range(0, len(final), size):
            chunk = slice(start, start + size)
            if sampled_rows is None:
                labels = teacher(final[chunk], objective.needs_whole_vocabulary)
            else:
                labels = Labels(linear(final[chunk].to(dtype), sampled_rows))
            inputs, counted = outputs[:, chunk].to(dtype).contiguous(), weights[:, chunk]
            values, grad_logits = divergence(
                objective.loss,
                linear(inputs, matrix),
                labels.logits,
                labels.mass,
                mix,
                offsets,
                objective.compile,
            )
            kept = counted * _outside_weight(objective, labels)
            sums += torch.stack([values[0] * kept, *(values[1:] * counted), counted]).sum(-1)
            # Each row's weight multiplies a hidden state, which is much narrower than its logits.
            row_scales = (kept * scales[:, None])[..., None]
            torch.mul(linear(grad_logits, matrix.T), row_scales, out=grad_outputs[:, chunk])
            if grad_matrix is not None:
                scaled = torch.mul(inputs, row_scales, out=torch.empty_like(inputs))
                gradient_adder(matrix, sample is not None)(grad_matrix, grad_logits, scaled)
        ctx.save_for_backward(grad_outputs, grad_matrix)
        ctx.mark_non_differentiable(sums)
        return (sums[0] * scales).sum(), sums

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        grad_outputs, grad_matrix = ctx.saved_tensors
        grad_matrix = None if grad_matrix is None else grad_matrix * grad
        return grad_outputs * grad, grad_matrix, *[None] * 8


def _outside_weight(objective: Objective, labels: Labels) -> Tensor | float:
    if objective.outside_vocabulary == "renormalize":
        return 1.0
    weight = labels.best_is_inside if objective.outside_vocabulary == "drop" else labels.mass
    assert weight is not None
    return weight
