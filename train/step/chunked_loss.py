"""The output head and the loss, fused and run in chunks so that no full-length logits exist."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from eagle3_mla.model.kernels.divergence import divergence
from eagle3_mla.model.kernels.linear import compute_copy, gradient_adder, linear, zero_weight_gradient
from eagle3_mla.model.ttt.teacher import Labels, Teacher
from eagle3_mla.train.step.e2e_tv_loss import chain_factors, chain_losses, unrolled_chains
from eagle3_mla.train.step.sampled_vocabulary import VocabularySample

# Logits in one chunk. A CPU is fastest while they stay near its cache; a GPU wants large products.
CHUNK_LOGITS = {"cpu": 1 << 22, "cuda": 1 << 28}
STATISTICS = ("loss", "accuracy", "alpha", "labels")  # alpha is the chance that a sampled draft is accepted
_LOSS = STATISTICS.index("loss")
_ALPHA = STATISTICS.index("alpha")


@dataclass(frozen=True)
class Objective:
    """The loss to compute. The first three fields are the recipe's keys of the same names."""

    loss: str = "kl"
    outside_vocabulary: str = "renormalize"
    compile: bool = False
    with_alpha: bool = False  # work out the acceptance even if the loss does not need it
    top_k: int = 0  # return each row's best logits too

    @property
    def needs_alpha(self) -> bool:
        return self.with_alpha or self.loss != "kl"

    @property
    def needs_whole_vocabulary(self) -> bool:
        return self.needs_alpha or self.outside_vocabulary != "renormalize"


@dataclass(frozen=True)
class LossTargets:
    """What the rows [steps, labels] are trained on."""

    final: Tensor  # [labels, hidden]
    scales: Tensor  # [steps, labels]: each row's weight in the loss
    mix: Tensor  # [steps] or [steps, labels]: the share of KL in `lk_hybrid`, or of cross-entropy in `ce_l1`
    tokens: Tensor | None = None  # [labels]: the true next tokens. They need the whole vocabulary
    chains: Tensor | None = None  # for `e2e_tv`: see `e2e_tv_loss.py`


class RowLosses(NamedTuple):
    total: Tensor  # the sum of the rows' losses times their `scales`
    values: Tensor  # [3, steps, labels]: each row's loss, hit and alpha, with no gradient
    # [steps, labels, top_k], best first. The text's token takes the last place if it is not among them.
    top_logits: Tensor
    top_ids: Tensor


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
    tokens: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the sum over labels of `weights` [steps, labels] x `scales` [steps] x loss, and sums to report.

    `outputs` is [steps, labels, hidden] and `mix` [steps]. The sums are [STATISTICS, steps], weighted by
    `weights` alone. Accuracy is judged on the draft vocabulary, or its `sample`; alpha is 0 unless the
    objective needs it.
    """
    chains = unrolled_chains(len(weights), len(final), final.device) if objective.loss == "e2e_tv" else None
    targets = LossTargets(final, weights * scales[:, None], mix, tokens, chains)
    found = row_losses(objective, teacher, outputs, lm_head, targets, sample)
    return found.total, torch.cat([found.values * weights, weights[None]]).sum(-1)


def row_losses(
    objective: Objective,
    teacher: Teacher,
    outputs: Tensor,
    lm_head: Tensor,
    targets: LossTargets,
    sample: VocabularySample | None = None,
    bias: tuple[Tensor, Tensor] | None = None,
) -> RowLosses:
    """Return the total loss and each row's values.

    `bias` is `Head.logit_bias`: codes [labels, rank] and a table [vocabulary, rank], whose product is added
    to the logits.
    """

    def with_copy(weight: Tensor) -> tuple[Tensor, Tensor]:
        """Return the weight, which takes the gradient, and its copy in the compute type."""
        copy = compute_copy(weight)
        copy = weight.detach() if copy is None else copy
        if sample:
            copy = copy[sample.ids]
            weight = weight[sample.ids] if weight.requires_grad else weight
        return weight, copy.to(teacher.inside.dtype)

    if sample and targets.tokens is not None:
        targets = replace(targets, tokens=torch.searchsorted(sample.ids, targets.tokens))
    bias_inputs = (bias[0], *with_copy(bias[1])) if bias else (None,) * 3
    with torch.autocast(outputs.device.type, enabled=False):
        inputs = outputs, *with_copy(lm_head), *bias_inputs, objective, teacher, targets, sample
        found = RowLosses(*_HeadLoss.apply(*inputs))
    return found._replace(top_ids=sample.ids[found.top_ids]) if sample else found


class _HeadLoss(torch.autograd.Function):
    """The fused output head and loss. Gradients are computed in the forward pass, from each chunk's logits.

    `matrix` is `lm_head` in the compute type, and `table` is `table_weight` in that type. The weights
    themselves are there only to take the gradients. `codes` and `table` are those of `Head.logit_bias`, and
    are None for a head without one.
    """

    @staticmethod
    def forward(
        ctx: Any,
        outputs: Tensor,
        lm_head: Tensor,
        matrix: Tensor,
        codes: Tensor | None,
        table_weight: Tensor,
        table: Tensor,
        objective: Objective,
        teacher: Teacher,
        targets: LossTargets,
        sample: VocabularySample | None,
    ) -> tuple[Tensor, ...]:
        dtype = matrix.dtype
        steps, count, _ = outputs.shape
        sampled = sample is not None
        grad_outputs = torch.empty_like(outputs)
        grad_codes = None if codes is None else torch.empty_like(codes)
        grad_matrix = zero_weight_gradient(lm_head) if ctx.needs_input_grad[1] else None
        grad_table = zero_weight_gradient(table_weight) if ctx.needs_input_grad[4] else None
        values = targets.scales.new_zeros(3, steps, count)
        top_logits = matrix.new_empty(steps, count, objective.top_k)
        top_ids = torch.empty_like(top_logits, dtype=torch.long)
        loss = objective.loss
        mix = targets.mix.view(steps, -1).expand(steps, count)
        chains = targets.chains
        size = max(CHUNK_LOGITS.get(outputs.device.type, 1 << 24) // (steps * len(matrix)), 16)
        if chains is not None:  # the hybrid loss without its KL is 1 - alpha
            loss = "lk_hybrid"
            mix = torch.zeros_like(mix)
            size = max(size, chains.shape[1])

        def backward_chunk(
            chunk: slice, inputs: Tensor, grad_logits: Tensor, outside_weight: Tensor | None
        ) -> None:
            """Compute a chunk's gradients.

            Each row's weight multiplies a hidden state, which is much narrower than its logits.
            """
            scales = (
                targets.scales if chains is None else chain_factors(values[_ALPHA], targets.scales, chains)
            )
            row_scales = scales[:, chunk, None]
            if outside_weight is not None:
                row_scales = row_scales * outside_weight[:, None]
            torch.mul(linear(grad_logits, matrix.T), row_scales, out=grad_outputs[:, chunk])
            if grad_matrix is not None:
                scaled = torch.mul(inputs, row_scales, out=torch.empty_like(inputs))
                gradient_adder(matrix, sampled)(grad_matrix, grad_logits, scaled)
            if codes is not None and grad_codes is not None:
                grad_codes[chunk] = (linear(grad_logits, table.T) * row_scales).sum(0)
                if grad_table is not None:
                    scaled = (codes[chunk] * row_scales).to(dtype)
                    gradient_adder(table, sampled)(grad_table, grad_logits, scaled)

        # An `e2e_tv` chain may end in the next chunk, so there each chunk's gradients wait for that one.
        pending: list[tuple[slice, Tensor, Tensor, Tensor | None]] = []
        sampled_rows, offsets = (teacher.inside[sample.ids], sample.offsets) if sample else (None, None)
        for start in range(0, count, size):
            chunk = slice(start, start + size)
            final = targets.final[chunk]
            tokens = None if targets.tokens is None else targets.tokens[chunk]
            if sampled_rows is None:
                labels = teacher(final, objective.needs_whole_vocabulary)
            else:
                labels = Labels(linear(final.to(dtype), sampled_rows), values.new_ones(len(final)))
            inputs = outputs[:, chunk].to(dtype).contiguous()
            logits = linear(inputs, matrix)
            if codes is not None:
                logits += linear(codes[chunk].to(dtype), table)
            if objective.top_k:
                assert tokens is not None
                top_logits[:, chunk], top_ids[:, chunk] = _topk_including(tokens, logits, objective.top_k)
            mass = labels.mass if objective.needs_alpha else None
            values[:, :, chunk], grad_logits = divergence(
                loss, logits, labels.logits, mass, mix[:, chunk], offsets, objective.compile, tokens
            )
            if (outside_weight := _outside_weight(objective, labels)) is not None:
                values[_LOSS, :, chunk] *= outside_weight
            pending.append((chunk, inputs, grad_logits, outside_weight))
            if chains is None or start > 0:
                backward_chunk(*pending.pop(0))
        if chains is not None:
            backward_chunk(*pending.pop())
            values[_LOSS] = chain_losses(values[_ALPHA], chains)
        total = (values[_LOSS] * targets.scales).sum()
        ctx.save_for_backward(grad_outputs, grad_matrix, grad_codes, grad_table, matrix, top_ids)
        ctx.mark_non_differentiable(values, top_ids)
        return total, values, top_logits, top_ids

    @staticmethod
    def backward(
        ctx: Any, grad: Tensor, _: Tensor, grad_top: Tensor, __: Tensor
    ) -> tuple[Tensor | None, ...]:
        *known, matrix, top_ids = ctx.saved_tensors
        grad_outputs, grad_matrix, grad_codes, grad_table = (None if x is None else x * grad for x in known)
        if top_ids.numel():  # only heads with a frozen output head and no bias ask for their best logits
            ids = top_ids.flatten()
            weights = grad_top.flatten()
            top_k = top_ids.shape[-1]
            starts = ids.new_full((len(ids) // top_k,), top_k).cumsum(0) - top_k
            through_top = F.embedding_bag(ids, matrix, starts, per_sample_weights=weights, mode="sum")
            assert grad_outputs is not None
            grad_outputs = through_top.view_as(grad_outputs) + grad_outputs
        return grad_outputs, grad_matrix, None, grad_codes, grad_table, *[None] * 5


def _topk_including(tokens: Tensor, logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    ids = logits.topk(count).indices
    ids[..., -1] = torch.where((ids == tokens[:, None]).any(-1), ids[..., -1], tokens)
    return logits.gather(-1, ids), ids


def _outside_weight(objective: Objective, labels: Labels) -> Tensor | None:
    if objective.outside_vocabulary == "renormalize":
        return None
    weight = labels.best_is_inside if objective.outside_vocabulary == "drop" else labels.mass
    assert weight is not None
    return weight
