"""First weights by least squares, so that training starts from a head that already drafts.

The next token reaches the head's residual stream only through attention, which a random head needs many
steps to discover. Here each row starts by attending to itself. The latent holds the principal components
of its token's embedding, and a few heads carry them through unchanged. The layer is then linear in the
aux states and the latent, so one ridge regression on the target's next final state gives `fc` and `o_proj`.
`copying_start.py` then adds heads that copy. The architecture is untouched.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from eagle3_mla.console import progress
from eagle3_mla.data.capture.modes import MakeRoom
from eagle3_mla.data.prepare.draft_vocabulary import count_tokens
from eagle3_mla.data.stores.tokens import TokenStore
from eagle3_mla.model.heads.base import Head
from eagle3_mla.model.heads.config import HeadConfig
from eagle3_mla.model.heads.kinds import kind_of
from eagle3_mla.model.ttt.pack import Pack
from eagle3_mla.recipe import Recipe
from eagle3_mla.train.first_weights.algebra import normed, signed
from eagle3_mla.train.first_weights.copying import LatentShares, start_copying
from eagle3_mla.train.parallel.ranks import Ranks
from eagle3_mla.train.step.feed import Feed

_LABELS_PER_INPUT = 12
_KEPT_NUMBERS = 4e9  # of states, on the hosts of all ranks together
_RIDGE = 0.01  # relative to the inputs' mean square
_COMMON_TOKENS = 16384  # the principal components are those of the most frequent tokens
_OWN_SCORE = 8.0  # a row's attention score on itself; on another token it is near 0
_VALUE_GAIN = 10.0  # updates have one size, so values and `o_proj` learn alike only if their sizes are near
_STATE_SIZE = 4.0  # of the residual stream: large enough that the first updates do not drown the fit


def wants_fitted_start(recipe: Recipe) -> bool:
    draft = recipe.draft
    is_new = kind_of(draft).has_fitted_start and not draft.init_from
    return recipe.train.start == "fitted" and is_new and draft.output_head != "random"


def start_from_fit(
    head: Head, tokens: TokenStore, feed: Feed, ranks: Ranks, seed: int, make_room: MakeRoom
) -> None:
    """Fit on the run's first batches, which it then trains on like any others. Every rank calls this."""
    config, schedule = head.config, feed.schedule
    labels = _LABELS_PER_INPUT * (len(config.aux_layers) * config.hidden_size + config.attention.kv_lora_rank)
    share_of_epoch = min(labels / schedule.labels_per_epoch, 1)
    steps = min(math.ceil(share_of_epoch * schedule.steps_per_epoch), feed.total_steps)
    counts = torch.from_numpy(count_tokens(tokens["train"], config.vocab_size))
    shares = LatentShares.of(config)
    kept: list[Pack] = []  # copying is fitted on the first of the batches, which need no second capture
    norm = head.norm.weight.detach().to(ranks.device, torch.float64)  # the target's, which the fit scales
    with progress("Fitting the first weights", steps, "batches") as bar:

        def packs() -> Iterator[Pack]:
            room = _KEPT_NUMBERS
            for batch in feed.batches(range(steps), make_room):
                kept.extend(batch.packs if shares and room > 0 else ())
                room -= batch.tokens * (len(config.aux_layers) + 1) * config.hidden_size
                yield from batch.packs
                bar.advance()
                ranks.gather(None)  # no rank may delete a rolling window that another still reads

        generator, width = torch.Generator().manual_seed(seed), shares.token if shares else None
        if fit_start(head, counts, packs(), ranks.device, ranks.add_up, generator, width) and shares:
            start_copying(head, shares, kept, partial(wanted_stream, norm), ranks.device, ranks.add_up)


def wanted_stream(norm: Tensor, final: Tensor) -> Tensor:
    """The residual stream from which the target's final `norm` would make `final`."""
    return torch.where(norm != 0, _STATE_SIZE * final / norm, 0)


@torch.no_grad()
def fit_start(
    head: Head,
    token_counts: Tensor,
    packs: Iterable[Pack],
    device: torch.device,
    add_up: Callable[[Tensor], Tensor],
    generator: torch.Generator,
    width: int | None = None,
) -> bool:
    """Rewrite a new head on the CPU, whose final norm and output rows are the target's.

    Each rank brings its own `packs`, and `add_up` sums over the ranks. The sums are in float64, so the
    result does not depend on how the packs were shared out. `width` is how much of the latent the token
    may take. Returns whether there was anything to fit on.
    """
    shape = head.config.attention
    width = width or min(
        shape.kv_lora_rank, shape.q_lora_rank or 0, shape.heads * shape.value_width, head.config.hidden_size
    )
    components = _principal_components(head, token_counts, width, device)
    gram, cross, count = (add_up(sums) for sums in _moments(head, components, packs, device))
    if not (count > 0 and components.any()):
        return False
    coefficients, confidence = _ridge(gram.div_(count), cross.div_(count), int(count), head.config)
    from_aux, from_latent = (_STATE_SIZE * coefficients.float().cpu()).split(
        [head.fc.weight.shape[1], width], 1
    )

    attention = head.layer().self_attn
    _attend_to_own_token(head, components.cpu(), generator)
    # The first values are a rotation of the latent, which `o_proj` undoes.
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
    head.norm.weight.mul_(confidence)
    return True


def _principal_components(head: Head, counts: Tensor, width: int, device: torch.device) -> Tensor:
    """[width, hidden]: maps a normed embedding to uncorrelated numbers of equal size and zero mean."""
    tokens = counts.sort(descending=True, stable=True).indices[:_COMMON_TOKENS]
    shares = (counts[tokens].double() / counts[tokens].sum()).to(device)
    embedded = normed(head.embedding[tokens].to(device, torch.float64), head)
    mean = shares @ embedded
    centred = (embedded - mean) * shares.sqrt()[:, None]
    variances, vectors = torch.linalg.eigh(centred.T @ centred)
    variances, vectors = variances.flip(0)[:width], vectors.flip(1)[:, :width].T
    # Any direction without variance would be an accident of rounding.
    components = signed(vectors.T).T * torch.where(variances > 1e-6, variances.rsqrt(), 0)[:, None]
    components -= (components @ mean)[:, None] * mean / (mean @ mean).clamp(min=1e-12)  # in place of a bias
    return (components * head.fc.weight.std().item() / components.std().clamp(min=1e-12)).float()


def _moments(
    head: Head, components: Tensor, packs: Iterable[Pack], device: torch.device
) -> tuple[Tensor, Tensor, Tensor]:
    """The sums of inputs by inputs, of inputs by outputs, and of the labels' weights."""
    config, (width, hidden) = head.config, components.shape
    inputs = len(config.aux_layers) * hidden + width
    gram, cross, count = (
        torch.zeros(size, dtype=torch.float64, device=device)
        for size in ((inputs, inputs), (inputs, hidden), ())
    )
    norm = head.norm.weight.to(device, torch.float64)
    for pack in packs:
        aux = pack.aux[pack.rows].to(device, torch.float64)
        if config.fc_norm:
            aux = normed(aux.unflatten(1, (-1, hidden)), head).flatten(1)
        embedded = normed(head.embedding[pack.next_tokens[pack.rows]].to(device, torch.float64), head)
        latent = normed(
            F.pad(embedded @ components.double().T, (0, config.attention.kv_lora_rank - width)), head
        )
        x = torch.cat([aux, latent[:, :width]], 1)
        y = wanted_stream(norm, pack.final.to(device, torch.float64)) / _STATE_SIZE
        usable = x.isfinite().all(1) & y.isfinite().all(1)
        x, y, weights = x[usable], y[usable], pack.weights[0].to(device)[usable]
        weighted = (x * weights[:, None]).T
        gram.addmm_(weighted, x)
        cross.addmm_(weighted, y)
        count += weights.double().sum()
    return gram, cross, count


def _ridge(gram: Tensor, cross: Tensor, labels: int, config: HeadConfig) -> tuple[Tensor, float]:
    """The coefficients [hidden, inputs], and how far to trust a prediction once it is normed to full size."""
    # Without `fc_norm` the aux states differ in size by orders of magnitude, so each has its own penalty.
    sizes = torch.cat(
        [block.mean().expand(len(block)) for block in gram.diagonal().split(config.hidden_size)]
    )
    penalty = max(_RIDGE, 0.1 * len(gram) / max(labels, 1)) * sizes + 1e-12
    gram.diagonal().add_(penalty)
    solution = torch.cholesky_solve(cross, torch.linalg.cholesky(gram))
    agreement = (solution * cross).sum() / config.hidden_size
    mean_square = agreement - (penalty[:, None] * solution**2).sum() / config.hidden_size
    return solution.T, float((agreement / mean_square.clamp(min=1e-12).sqrt()).clamp(0.1, 1))


def _attend_to_own_token(head: Head, components: Tensor, generator: torch.Generator) -> None:
    """Queries and keys become the same random projection of the same latent."""
    attention, shape, (width, hidden) = head.layer().self_attn, head.config.attention, components.shape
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
    # The latent's norm spreads its size over fewer numbers than the query's does, if it has unused ones.
    queries[:, : shape.nope_width, :width] = keys[..., :width] * math.sqrt(shape.kv_lora_rank / width)
    queries[:, shape.nope_width :] *= 0.1
