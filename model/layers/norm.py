"""The norm of every model here."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from eagle3_mla.model.kernels.norm import CpuRMSNorm, is_training_eagerly


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(self.weight.dtype)
        if x.is_cpu and is_training_eagerly(self.weight):
            return CpuRMSNorm.apply(x, self.weight, self.eps)
        return F.rms_norm(x, self.weight.shape, self.weight, self.eps)
