"""`e2e_tv`, the loss on a whole chain of drafts (arXiv 2606.12370, equation 13).

A chain's draft j is accepted with the probability alpha_1 ... alpha_j, and its loss is 1 minus that product.
So the gradient of a row is that of its own 1 - alpha, times a factor that depends on the rest of its chain.

`alpha` and `scales` are [steps, labels]. `chains` [chains, steps] holds each draft's index in such a tensor,
flattened. Where a chain has no draft, it holds the index just past the end.
"""

import torch
import torch.nn.functional as F
from torch import Tensor


def unrolled_chains(steps: int, labels: int, device: torch.device) -> Tensor:
    """Return the `chains` of a TTT unroll. The chain that starts at label i has label i + k at step k."""
    step = torch.arange(steps, device=device)
    label = torch.arange(labels, device=device)[:, None] + step
    return (step * labels + label).masked_fill(label >= labels, steps * labels)


def chain_losses(alpha: Tensor, chains: Tensor) -> Tensor:
    """Return each draft's loss, [steps, labels]."""
    return _by_row(1 - _by_chain(alpha, chains).cumprod(1), chains, alpha)


def chain_factors(alpha: Tensor, scales: Tensor, chains: Tensor) -> Tensor:
    """Return the derivative of the sum of `scales` x `chain_losses` by each row's 1 - alpha."""
    accepted = _by_chain(alpha, chains)
    onward = _by_chain(scales, chains)
    for step in reversed(range(chains.shape[1] - 1)):
        onward[:, step].addcmul_(accepted[:, step + 1], onward[:, step + 1])
    reached = F.pad(accepted[:, :-1].cumprod(1), (1, 0), value=1)  # the chance that all earlier drafts pass
    return _by_row(reached * onward, chains, alpha)


def _by_chain(by_row: Tensor, chains: Tensor) -> Tensor:
    return F.pad(by_row.flatten(), (0, 1))[chains]


def _by_row(by_chain: Tensor, chains: Tensor, like: Tensor) -> Tensor:
    flat = like.new_zeros(like.numel() + 1).scatter_(0, chains.flatten(), by_chain.flatten())
    return flat[:-1].view_as(like)
