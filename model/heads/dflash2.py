"""The DFlash2 head: the block backbone with convolutions, and a selector among each row's best tokens."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from eagle3_mla.model.heads.block import BlockHead, Candidates, ScoredDrafts, derive_backbone, token_rank
from eagle3_mla.model.heads.block_config import Convolution, Selector
from eagle3_mla.model.heads.config import HeadConfig
from eagle3_mla.model.layers.linear import Linear
from eagle3_mla.model.target.config import TargetConfig
from eagle3_mla.recipe.draft import DraftSettings

# These are the sizes of the published heads.
_TAPS = 2
_GROUP_SIZE = 16
_TOP_K = 16


def derive_dflash2_config(target: TargetConfig, draft: DraftSettings) -> HeadConfig:
    return derive_backbone(
        target,
        draft,
        anchor_drafts=False,
        convolution=Convolution(_TAPS, math.gcd(_GROUP_SIZE, target.hidden_size)),
        selector=Selector(token_rank(target, draft), min(_TOP_K, target.vocab_size)),
    )


class CandidateSelector(nn.Module):
    """DFlash2's scorer of candidates.

    Token y after token x gains sum(predecessor[x] * projection(the row's output) * successor[y]).
    """

    def __init__(self, vocab_size: int, hidden_size: int, rank: int) -> None:
        super().__init__()
        self.predecessor_codebook = nn.Parameter(torch.empty(vocab_size, rank))
        self.successor_codebook = nn.Parameter(torch.empty(vocab_size, rank))
        self.hidden_projection = Linear(hidden_size, rank)


class DFlash2Head(BlockHead):
    def __init__(self, config: HeadConfig, embedding: Tensor, vocabulary: Tensor | None = None) -> None:
        super().__init__(config, embedding, vocabulary)
        assert self.block.selector
        self._top_k = self.block.selector.top_k
        rank = self.block.selector.rank
        self.candidate_selector = CandidateSelector(config.vocab_size, config.hidden_size, rank)

    def initialize(self, generator: torch.Generator) -> None:
        """Initialize the weights. The selector starts by changing nothing."""
        super().initialize(generator)
        nn.init.zeros_(self.candidate_selector.successor_codebook)

    def candidates(self, logits: Tensor, outputs: Tensor) -> Candidates:
        return self.among(*logits.topk(self._top_k), outputs)

    def among(self, logits: Tensor, ids: Tensor, outputs: Tensor) -> Candidates:
        """Return candidates that have been chosen already, with what scores them."""
        return Candidates(logits.float(), ids, self.candidate_selector.hidden_projection(outputs))

    def scores(self, candidates: Candidates, previous: Tensor) -> Tensor:
        selector = self.candidate_selector
        logits, ids, query = candidates
        assert ids is not None and query is not None
        wanted = F.embedding(previous, selector.predecessor_codebook) * query
        return logits + (F.embedding(ids, selector.successor_codebook) * wanted[..., None, :]).sum(-1)

    def auxiliary_loss(self, drafts: ScoredDrafts) -> Tensor:
        """Return the cross-entropy of the selector's scores on the text's token."""
        scores = self.scores(self.among(drafts.top_logits, drafts.top_ids, drafts.outputs), drafts.previous)
        return -(scores.log_softmax(-1) * (drafts.top_ids == drafts.tokens[:, None])).sum(-1)
