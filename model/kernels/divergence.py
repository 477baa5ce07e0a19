"""The losses on a chunk of logits, each with its gradient.

With target p and draft q, acceptance is alpha = sum(min(p, q)), where p is not renormalised on the draft
vocabulary. `lk_likelihood` is -log(alpha); `lk_hybrid` is mix * KL + (1 - mix) * (1 - alpha).
`ce_l1` is mix * the cross-entropy on the text's token + (1 - mix) * sum|p - q|, and that sum is 2 - 2 alpha.
"""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from eagle3_mla.model.kernels.choice.chooser import choose
from eagle3_mla.model.kernels.choice.operation import TRITON, Operation, RandomInputs, Trial, in_triton

# A sampled vocabulary's size is a multiple of this, unless it is the whole vocabulary. In rows of other
# lengths, the loss kernel loses its 128-bit accesses, and cuBLAS its fastest products.
SAMPLE_MULTIPLE = 64


def divergence(
    loss: str,
    logits: Tensor,
    target: Tensor,
    mass: Tensor | None,
    mix: Tensor,
    offsets: Tensor | None = None,
    compile: bool = False,
    tokens: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return each row's loss, hit and alpha [3, steps, labels], and the gradient. It may overwrite `logits`.

    `logits` [steps, labels, vocabulary] are the draft's and `target` [labels, vocabulary] the target's. A hit
    is 1 where the draft's best token is the target's. Alpha is 0 without `mass` [labels], the target's
    probability inside the vocabulary, which every loss but `kl` needs. `mix` is [steps, labels] and `tokens`
    [labels]. `offsets` [vocabulary] are those of a sampled vocabulary, and are added to both sets of logits.
    """
    size = logits.shape[-1]
    sampled = offsets is not None
    if sampled and size % SAMPLE_MULTIPLE == 0:
        size = 1 << size.bit_length()  # every step's sample has another size
    alpha = loss == "kl" and mass is not None
    version = choose(DIVERGENCE, logits, loss=loss, vocabulary=size, sampled=sampled, alpha=alpha)
    version = _compiled() if compile and version is _plain else version
    return version(loss, logits, target, mass, mix, offsets, tokens if loss == "ce_l1" else None)


def log_sum_and_max(logits: Tensor) -> Tensor:
    """Return the log-sum-exp and the maximum of each row of `logits`: [2, rows] in float32."""
    return choose(LOG_SUM_AND_MAX, logits, vocabulary=logits.shape[-1])(logits)


def _plain(
    loss: str,
    logits: Tensor,
    target: Tensor,
    mass: Tensor | None,
    mix: Tensor,
    offsets: Tensor | None,
    tokens: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Compute the loss in float32, and in place wherever that saves a temporary."""
    best = target.max(-1, keepdim=True).indices
    log_p = (target.float() if offsets is None else target + offsets).log_softmax(-1)
    p = log_p.exp()
    log_q = logits.float()
    hit = (log_q.gather(-1, best.expand(len(log_q), -1, -1))[..., 0] >= log_q.amax(-1)).float()
    torch.log_softmax(log_q if offsets is None else log_q.add_(offsets), -1, out=log_q)
    if tokens is None:
        kl = (p * log_p).sum(-1) - torch.bmm(log_q.transpose(0, 1), p[..., None])[..., 0].T
    else:  # the cross-entropy is the KL divergence from a certain token
        kl = -log_q.gather(-1, tokens[:, None].expand(len(log_q), -1, -1))[..., 0]
    q = log_q.exp_()
    if mass is None:
        return torch.stack([kl, hit, torch.zeros_like(kl)]), q.sub_(p).to(logits.dtype)
    true_p = p * mass[:, None]
    alpha = q.minimum(true_p).sum(-1).clamp(min=1e-20)
    if loss == "kl":
        return torch.stack([kl, hit, alpha]), q.sub_(p).to(logits.dtype)
    below = q * (q < true_p)
    grad_alpha = below.addcmul_(q, below.sum(-1, keepdim=True), value=-1)
    if loss == "lk_likelihood":
        return torch.stack([-alpha.log(), hit, alpha]), grad_alpha.div_(-alpha[..., None]).to(logits.dtype)
    rest = 1 - mix
    if tokens is not None:
        p = p.zero_().scatter_(-1, tokens[:, None], 1)
        rest = 2 * rest
    grad = q.sub_(p).mul_(mix[..., None]).addcmul_(grad_alpha, rest[..., None], value=-1)
    return torch.stack([mix * kl + rest * (1 - alpha), hit, alpha]), grad.to(logits.dtype)


@cache
def _compiled() -> Callable[..., tuple[Tensor, Tensor]]:
    return torch.compile(_plain, dynamic=True)


def _plain_log_sum_and_max(logits: Tensor) -> Tensor:
    logits = logits.float()
    return torch.stack([logits.logsumexp(-1), logits.amax(-1)])


def _trial(rand: RandomInputs, loss: str, vocabulary: int, sampled: bool, alpha: bool = False) -> Trial:
    labels = max(rand.rows // 16, 1)
    # Triton compiles another kernel for an aligned size, so the trial's is aligned if the run's is.
    size = vocabulary - SAMPLE_MULTIPLE if sampled and vocabulary % SAMPLE_MULTIPLE == 0 else vocabulary
    target = 3 * rand(labels, size)
    logits = target + rand(2, labels, size)  # near enough to hit in some rows
    mass, mix = (rand(*count, dtype=torch.float32).sigmoid() for count in ((labels,), (2, labels)))
    tokens = (target + rand(labels, size)).argmax(-1) if loss == "ce_l1" else None
    offsets = rand(size, dtype=torch.float32).abs() if sampled else None

    def run(version: Callable[..., tuple[Tensor, Tensor]]) -> list[Tensor]:
        given = mass if alpha or loss != "kl" else None
        values, grad = version(loss, logits.clone(), target, given, mix, offsets, tokens)
        return [*values, grad]

    return run


def _trial_of_sums(rand: RandomInputs, vocabulary: int) -> Trial:
    logits = 3 * rand(max(rand.rows // 16, 1), vocabulary)
    return lambda version: list(version(logits))


DIVERGENCE = Operation(
    "loss", _plain, {TRITON: in_triton("divergence", "divergence")}, _trial, {4: 1e-3, 2: 2e-2}
)
LOG_SUM_AND_MAX = Operation(
    "teacher's log-sum-exp",
    _plain_log_sum_and_max,
    {TRITON: in_triton("divergence", "log_sum_and_max")},
    _trial_of_sums,
    {4: 1e-4, 2: 1e-4},
)
