"""First weights by least squares, so that training starts from a head that already drafts.

An EAGLE-3 head reads the target's aux states through `fc`, but the next token reaches its residual stream
only through attention. A random head needs many steps to discover that. So the layer is first set up to be
linear, and then fitted:

1. The latent is made to hold a code of the row's token: the principal components of its embedding.
2. Each row attends only to itself, and the first few attention heads pass that code on to `o_proj`. The
   feed-forward block adds nothing.
3. The stream is then `fc` of the aux states plus `o_proj` of the code. One ridge regression on the target's
   next final state gives both matrices.

`copying.py` then adds attention heads that copy. Only weights are changed, never the architecture.
"""

import math
from collections.abc import Callable, Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from eagle3_mla.model.heads.base import Head
from eagle3_mla.model.ttt.pack import Pack
from eagle3_mla.train.first_weights.algebra import (
    AllReduce,
    Moments,
    NormedInputs,
    chunks,
    leading_subspace,
    ridge_regression,
    true_float32,
)

_RIDGE = 0.01  # relative to the inputs' mean square
_COMMON_TOKENS = 16384  # the principal components are those of the most frequent tokens
_OWN_SCORE = 8.0  # a row's attention score on itself; on a row with another token it is near 0
# The value projection is multiplied by this and `o_proj` is divided by it. That brings their sizes close,
# as they must be to learn equally fast, since the optimizer's updates do not scale with a weight's size.
_VALUE_GAIN = 10.0
STATE_SIZE = 4.0  # RMS of the wanted stream: large enough that the first updates do not drown the fit


def target_residual(norm: Tensor, final: Tensor) -> Tensor:
    """Return the residual stream from which the target's final `norm` would make `final`."""
    return torch.where(norm != 0, STATE_SIZE * final / norm, 0)


@torch.no_grad()
@true_float32()
def fit_start(
    head: Head,
    token_counts: Tensor,
    packs: Iterable[Pack],
    device: torch.device,
    all_reduce: AllReduce,
    generator: torch.Generator,
    width: int | None = None,
) -> bool:
    """Overwrite a new head, which is on the CPU and has the target's final norm and output rows.

    Each rank brings its own `packs`. Beyond rounding, the result does not depend on how they are split.
    `width` is how many numbers of the latent the token's code may take. Returns whether there was anything
    to fit on.
    """
    shape = head.config.attention
    width = width or min(
        shape.kv_lora_rank, shape.q_lora_rank or 0, shape.heads * shape.value_width, head.config.hidden_size
    )
    inputs = NormedInputs(head, device)
    components = principal_components(inputs, token_counts, width)
    # They become rows of two projections, so they get the size of the head's random weights.
    components *= head.fc.weight.std().item() / components.std().clamp(min=1e-12)
    moments = _moments(inputs, components, inputs.to_device(head.norm.weight), packs).finish(all_reduce)
    if not (moments.weight and components.any()):
        return False
    coefficients, explained = ridge_regression(moments, input_ridge(moments, head.config.hidden_size))
    from_aux, from_latent = coefficients.cpu().split([head.fc.weight.shape[1], width], 1)

    attention = head.layer().self_attn
    _attend_to_own_token(head, components.cpu(), generator)
    # The first attention heads' values are a random rotation of the code, which `o_proj` undoes.
    size = float(head.fc.weight.std()) * math.sqrt(width)
    rotation = torch.linalg.qr(torch.randn(width, width, generator=generator, dtype=torch.float64)).Q.float()
    values = attention.kv_b_proj.weight.unflatten(0, (shape.heads, -1))[:, shape.nope_width :]
    for index, rows in enumerate((size * rotation).split(shape.value_width)):
        values[index, : len(rows), :width] = rows
    attention.o_proj.weight.mul_(0.1)[:, :width] = from_latent @ rotation.T / size
    values.mul_(_VALUE_GAIN)
    attention.o_proj.weight.div_(_VALUE_GAIN)
    head.fc.weight.copy_(from_aux)
    head.get_parameter("layers.0.mlp.down_proj.weight").zero_()
    # The final norm brings even a poor prediction to full size. Shrink it, or the head is overconfident.
    head.norm.weight.mul_(min(max(explained / STATE_SIZE, 0.1), 1))
    return True


def common_tokens(
    inputs: NormedInputs, counts: Tensor, rows_of: Callable[[Tensor], Tensor], outputs: int = 0
) -> Moments:
    """Return the moments of the most frequent tokens' rows. A row has hidden size + `outputs` numbers."""
    tokens = counts.sort(descending=True, stable=True).indices[:_COMMON_TOKENS]
    moments = Moments(inputs.device, inputs.config.hidden_size, outputs)
    for part in chunks(len(tokens)):
        moments.add(rows_of(tokens[part]), counts[tokens[part]].float())
    return moments.finish()


def principal_components(inputs: NormedInputs, counts: Tensor, width: int) -> Tensor:
    """Return the matrix [width, hidden] that maps a normed embedding to white numbers of zero mean."""
    moments = common_tokens(inputs, counts, inputs.embedded)
    components = leading_subspace(moments.covariance, width)[1].T
    mean = moments.mean
    # The projection has no bias that could cancel the mean, so it is made blind to the mean's direction.
    return components - (components @ mean)[:, None] * mean / (mean @ mean).clamp(min=1e-12)


def _moments(inputs: NormedInputs, components: Tensor, norm: Tensor, packs: Iterable[Pack]) -> Moments:
    """Return the moments of a row's aux states and token code, with its target residual as the output."""
    config = inputs.config
    width, hidden = components.shape
    moments = Moments(inputs.device, len(config.aux_layers) * hidden + width, hidden)
    for pack in packs:
        for labels in chunks(len(pack.rows)):
            rows = pack.rows[labels]
            code = inputs.embedded(pack.next_tokens[rows]) @ components.T
            latent = inputs.normed(F.pad(code, (0, config.attention.kv_lora_rank - width)))
            wanted = target_residual(norm, inputs.to_device(pack.final[labels]))
            columns = [inputs.aux(pack, rows), latent[:, :width], wanted]
            moments.add(torch.cat(columns, 1), pack.weights[0, labels])
    return moments


def input_ridge(moments: Moments, hidden: int) -> Tensor:
    """Return the penalty of each input. It grows when there are few labels for so many inputs."""
    # Without `fc_norm` the aux states differ in size by orders of magnitude, so each has its own penalty.
    sizes = torch.cat([state.mean().expand(len(state)) for state in moments.mean_squares().split(hidden)])
    return max(_RIDGE, 0.1 * moments.inputs / max(moments.weight, 1)) * sizes + 1e-12


def _attend_to_own_token(head: Head, components: Tensor, generator: torch.Generator) -> None:
    """Make queries and keys the same random projection of the token's code, so that a row matches itself."""
    attention = head.layer().self_attn
    shape = head.config.attention
    width, hidden = components.shape
    for projection, rank in ((attention.q_a_proj, width), (attention.kv_a_proj_with_mqa, shape.kv_lora_rank)):
        projection.weight[:rank] = 0
        projection.weight[:width, :hidden] = components
    keys = attention.kv_b_proj.weight.unflatten(0, (shape.heads, -1))[:, : shape.nope_width]
    keys.normal_(
        0,
        math.sqrt(_OWN_SCORE / (attention.scale * shape.nope_width * shape.kv_lora_rank)),
        generator=generator,
    )
    queries = attention.q_b_proj.weight.unflatten(0, (shape.heads, -1))
    queries[:, : shape.nope_width] = 0
    # The code fills only `width` numbers of the key's latent, so that latent's norm enlarges it. Match that.
    queries[:, : shape.nope_width, :width] = keys[..., :width] * math.sqrt(shape.kv_lora_rank / width)
    queries[:, shape.nope_width :] *= 0.1  # the rotary part stays random, and small enough not to matter
