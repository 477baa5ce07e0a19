"""The EAGLE-1 style head."""

import torch
import torch.nn.functional as F
from torch import Tensor

from eagle3_mla.model.heads.base import Head


class EagleHead(Head):
    """EAGLE-1 style, as Mistral Large 3 is served with."""

    def enter(self, tokens: Tensor, state: Tensor, positions: Tensor) -> Tensor:
        return self.fc(torch.cat([F.embedding(tokens, self.embedding).to(state.dtype), state], -1))
