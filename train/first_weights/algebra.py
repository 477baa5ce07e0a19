"""The arithmetic that the two fitted starts share."""

import torch.nn.functional as F
from torch import Tensor

from eagle3_mla.model.heads.base import Head


def normed(x: Tensor, head: Head) -> Tensor:
    """A norm of a new head, whose weights are still 1."""
    return F.rms_norm(x, x.shape[-1:], eps=head.config.rms_norm_eps)


def signed(vectors: Tensor) -> Tensor:
    """Each column with its largest entry positive: an eigenvector's sign would be an accident of rounding."""
    return vectors * vectors.gather(0, vectors.abs().argmax(0, keepdim=True)).sign()
