"""First weights for a block head by least squares, so that training starts from a head that already drafts.

A block's rows hold nothing but the anchor's token, and a random head needs many steps to find the newest
context with its attention. So the first layer is wired by hand, and the rest is fitted:

1. One ridge regression predicts the target's next final state from the newest aux states and the anchor.
2. Its part for the token becomes DSpark's Markov head, with a correction for each token that was seen.
3. Its part for the states becomes `fc`. The latent then holds a code of the context, or one of a row's token.
4. Some attention heads look a fixed number of positions back, and fetch those codes (`looking_back.py`).
5. A second regression, on what they really fetch, gives `o_proj`. All other blocks start by adding nothing.

Only weights are changed, never the architecture.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from eagle3_mla.model.blocks.block_pass import BlockPass
from eagle3_mla.model.blocks.layout import DraftsByLabel
from eagle3_mla.model.heads.block import BlockHead
from eagle3_mla.model.heads.dspark import DSparkHead
from eagle3_mla.model.ttt.pack import Pack
from eagle3_mla.train.first_weights.algebra import (
    AllReduce,
    Moments,
    NormedInputs,
    chunks,
    leading_subspace,
    ridge_regression,
    true_float32,
    whitening,
)
from eagle3_mla.train.first_weights.looking_back import CodeWidths, look_back
from eagle3_mla.train.first_weights.regression import (
    STATE_SIZE,
    common_tokens,
    input_ridge,
    principal_components,
    target_residual,
)

_PRIOR_LABELS = 4.0  # a token's correction is its mean error, shrunk as if it had this many more of zero
_LOGIT_RIDGE = 0.05  # relative to the mean variance of the output head's rows
_FIRST_POSITIONS = 32  # their states, the very first above all, are unlike those of any reply
_CONTEXT_GAIN = 2.0  # of `hidden_norm`: the context's code must stand out from what embeddings leak into it
_STEP_DECAY = 0.6  # later drafts count only if the earlier ones were accepted


@dataclass(frozen=True)
class _Prediction:
    """The first regression. Its outputs are final states times `to_logits`."""

    to_logits: Tensor  # [hidden, hidden]: after it, the distance of two states is that of their logits
    moments: Moments
    coefficients: Tensor  # [hidden, aux layers * hidden + hidden]

    def part(self, inputs: slice, count: int) -> tuple[Tensor, Tensor]:
        """Return the `leading_subspace` of what these inputs predict."""
        weights = self.coefficients[:, inputs]
        return leading_subspace(weights @ self.moments.covariance[inputs, inputs] @ weights.T, count)


@torch.no_grad()
@true_float32()
def fit_block_start(
    head: BlockHead,
    token_counts: Tensor,
    packs: Iterable[Pack],
    cached: Sequence[Pack],
    device: torch.device,
    all_reduce: AllReduce,
) -> None:
    """Overwrite a new head, which is on the CPU and has the target's final norm and output rows.

    `cached` holds some of the `packs` once those have been read. If there is nothing to fit on, or the head
    is too small, it stays as it is. Every rank calls this.
    """
    inputs = NormedInputs(head, device)
    hidden = head.config.hidden_size
    widths = CodeWidths.of(head.config)
    to_logits = _logit_metric(inputs, head.lm_head.weight, token_counts)
    moments = Moments(device, head.fc.weight.shape[1] + hidden, hidden)
    last_states = Moments(device, hidden, 1)
    for pack, labels, weights in _labels(packs):
        moments.add(_columns(inputs, pack, labels, to_logits), weights)
        rows = pack.rows[labels]
        # The constant must hold for a prompt's states too, so each label brings one from its sample's start.
        for some in (rows, rows - pack.positions[rows] // _FIRST_POSITIONS * _FIRST_POSITIONS):
            last_states.add(F.pad(_states(inputs, pack, some)[:, -hidden:], (0, 1), value=1), weights)
    moments = moments.finish(all_reduce)
    last_states = last_states.finish(all_reduce)
    if not (moments.weight and widths):
        return
    prediction = _Prediction(to_logits, moments, ridge_regression(moments, input_ridge(moments, hidden))[0])
    from_codes = None
    if isinstance(head, DSparkHead):
        from_codes = _fit_markov_head(head, inputs, prediction, cached, all_reduce)
    _wire_first_layer(head, inputs, token_counts, prediction, _constant_of(last_states), widths)
    _fit_output(head, cached, look_back(head, widths), from_codes, device, all_reduce)


def _labels(packs: Iterable[Pack]) -> Iterator[tuple[Pack, Tensor, Tensor]]:
    """Yield chunks of labels with their weights. A label counts once, at whichever steps it is trained."""
    for pack in packs:
        for labels in chunks(len(pack.rows)):
            yield pack, labels, pack.weights[:, labels].amax(0)


def _states(inputs: NormedInputs, pack: Pack, rows: Tensor) -> Tensor:
    """Return the rows' aux states, normed together.

    The norm after `fc` hides the size of the aux states, so the fit must not rely on it.
    """
    return inputs.normed(inputs.aux(pack, rows))


def _columns(inputs: NormedInputs, pack: Pack, labels: Tensor, to_logits: Tensor) -> Tensor:
    rows = pack.rows[labels]
    wanted = inputs.to_device(pack.final[labels]) @ to_logits
    return torch.cat([_states(inputs, pack, rows), inputs.embedded(pack.next_tokens[rows]), wanted], 1)


def _logit_metric(inputs: NormedInputs, lm_head: Tensor, counts: Tensor) -> Tensor:
    """Return a square root of the covariance of the common tokens' output rows."""
    covariance = common_tokens(inputs, counts, lambda tokens: inputs.to_device(lm_head[tokens])).covariance
    covariance /= covariance.diagonal().mean().clamp(min=1e-12)
    return torch.linalg.cholesky(covariance + _LOGIT_RIDGE * torch.eye(len(covariance), device=inputs.device))


def _constant_of(moments: Moments) -> Tensor:
    """Return the projection that comes nearest to giving 1 for every input. It stands in for a bias."""
    return ridge_regression(moments, 1e-3 * moments.mean_squares().mean() + 1e-12)[0][0]


def _fit_markov_head(
    head: DSparkHead,
    inputs: NormedInputs,
    prediction: _Prediction,
    packs: Sequence[Pack],
    all_reduce: AllReduce,
) -> Tensor:
    """Fit the Markov head.

    Return the matrix [rank, hidden] that turns a token's code into the final state of the same logits.
    """
    codes = head.markov_head.markov_w1.weight
    table = head.markov_head.markov_w2.weight
    count = prediction.moments.inputs
    hidden = head.config.hidden_size
    rank = codes.shape[1]
    of_token = slice(count - hidden, count)
    basis, _ = prediction.part(of_token, rank)
    coefficients = basis.T @ prediction.coefficients
    sums = torch.zeros(len(codes), rank + 1, device=inputs.device)  # of a token's errors, and of its weights
    for pack, labels, weights in _labels(packs):
        given, wanted = _columns(inputs, pack, labels, prediction.to_logits).tensor_split([count], 1)
        errors = F.pad(wanted @ basis - given @ coefficients.T, (0, 1), value=1).nan_to_num(0, 0, 0)
        tokens = pack.next_tokens[pack.rows[labels]].to(inputs.device)
        sums.index_put_((tokens,), errors * inputs.to_device(weights)[:, None], accumulate=True)
    sums = all_reduce(sums)
    from_codes = torch.linalg.solve_triangular(prediction.to_logits, basis.T, upper=False, left=False)
    for tokens in chunks(len(codes)):
        linear = (inputs.embedded(tokens) - prediction.moments.mean[of_token]) @ coefficients[:, of_token].T
        codes[tokens] = (linear + sums[tokens, :-1] / (sums[tokens, -1:] + _PRIOR_LABELS)).cpu()
        table[tokens] = (inputs.to_device(head.lm_head.weight[tokens]) @ from_codes.T).cpu()
    # AdamW's steps do not scale with a weight's size, so the two tables learn alike if their sizes are alike.
    balance = ((table.std(0) + 1e-6) / (codes.std(0) + 1e-6)).sqrt()
    codes.mul_(balance)
    table.div_(balance)
    return from_codes / balance.to(inputs.device)[:, None]


def _wire_first_layer(
    head: BlockHead,
    inputs: NormedInputs,
    counts: Tensor,
    prediction: _Prediction,
    constant_of_state: Tensor,
    widths: CodeWidths,
) -> None:
    """Make the latent hold a constant, the context's code and the token's code.

    The query's latent begins with the same constant. The context and the tokens pass the same projection, so
    they must use different directions.
    """
    hidden = head.config.hidden_size
    attention = head.layer().self_attn
    device = inputs.device
    assert head.block.mask_token is not None
    # Most rows of a block are the mask token, so the constant must hold for it, though no text has it.
    counts = counts.index_fill(0, torch.tensor(head.block.mask_token), max(int(counts.sum()) // 10, 1))
    tokens = common_tokens(
        inputs, counts, lambda some: F.pad(inputs.embedded(some), (0, 1), value=1), outputs=1
    )
    constant = _constant_of(tokens)
    token_code = principal_components(inputs, counts, widths.token)

    # The context goes where the embeddings vary least, and where neither of those two projections looks.
    ridge = 1e-2 * torch.linspace(1, 2, hidden, device=device)
    whiten = whitening(tokens.covariance[:, :hidden], tokens.mean[:hidden], ridge)
    taken = torch.cat([token_code, constant[None]])
    away = torch.eye(hidden, device=device) - (duals := torch.linalg.pinv(taken)) @ taken
    quiet, _ = leading_subspace(away @ whiten.T @ whiten @ away, widths.context)

    of_states = slice(prediction.moments.inputs - hidden)
    code = prediction.part(of_states, widths.context)[1].T @ prediction.coefficients[:, of_states]
    one = F.pad(constant_of_state, (of_states.stop - hidden, 0))
    code -= (code @ prediction.moments.mean[of_states])[:, None] * one
    # The constant and the code each get half of the context's energy. Then the norm changes them little.
    direction = F.normalize(duals[:, -1], dim=0)
    head.fc.weight.copy_(direction[:, None] * one + quiet @ code / math.sqrt(widths.context))
    head.fc.weight.mul_(STATE_SIZE * math.sqrt(hidden))
    head.hidden_norm.weight.fill_(_CONTEXT_GAIN)

    size = float(attention.kv_a_proj_with_mqa.weight.std()) * math.sqrt(hidden)  # of a random row's result
    context_size = _CONTEXT_GAIN * math.sqrt(hidden / 2 / widths.context)
    latent = attention.kv_a_proj_with_mqa.weight[: head.config.attention.kv_lora_rank].mul_(0.1)
    latent[: 1 + widths.context + widths.token] = (
        size * torch.cat([constant[None] * math.sqrt(widths.token), quiet.T / context_size, token_code]).cpu()
    )
    attention.q_a_proj.weight[0] = size * math.sqrt(len(attention.q_a_proj.weight)) * constant.cpu()
    attention.kv_a_proj_with_mqa.weight[head.config.attention.kv_lora_rank :] = constant.cpu()


def _fit_output(
    head: BlockHead,
    packs: Sequence[Pack],
    used: int,
    from_codes: Tensor | None,
    device: torch.device,
    all_reduce: AllReduce,
) -> None:
    """Fit the first `used` inputs of the first layer's `o_proj`."""
    moments = Moments(device, used, head.config.hidden_size)
    output = head.layer().self_attn.o_proj
    head.to(device)
    for pack in (pack.to(device) for pack in packs):
        table = DraftsByLabel.of(pack)
        attended = BlockPass(head).first_attention(pack).flatten(0, 1)
        columns = table.labels[table.filled.nonzero()[1]]
        every = torch.from_numpy(table.drafts[table.filled]), torch.from_numpy(columns)
        for part in chunks(len(columns)):
            drafts, labels = (each[part].to(device) for each in every)
            final = pack.final[labels].float()
            steps = drafts % len(pack.weights)
            if from_codes is not None and (bias := head.logit_bias(pack.next_tokens[pack.rows[labels]])):
                final -= bias[0] @ from_codes
            rows = torch.cat([attended[drafts, :used], target_residual(head.norm.weight, final)], 1)
            moments.add(rows, pack.weights[steps, labels] * _STEP_DECAY**steps)
    head.cpu()
    moments.finish(all_reduce)
    fitted, explained = ridge_regression(moments, 1e-3 * moments.mean_squares().mean() + 1e-12)
    for name, weight in head.named_parameters():
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            weight.zero_()
    output.weight[:, :used] = fitted.cpu()
    # The final norm brings even a poor prediction to full size. Shrink it, or the head is overconfident.
    head.norm.weight.mul_(min(max(explained / STATE_SIZE, 0.1), 1))
