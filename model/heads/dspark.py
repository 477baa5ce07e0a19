"""The DSpark head: the block backbone, a Markov head and a confidence head."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from eagle3_mla.model.heads.block import BlockHead, Candidates, ScoredDrafts, derive_backbone, token_rank
from eagle3_mla.model.heads.block_config import Markov
from eagle3_mla.model.heads.config import HeadConfig
from eagle3_mla.model.layers.linear import Linear
from eagle3_mla.model.target.config import TargetConfig
from eagle3_mla.recipe.draft import DraftSettings


def derive_dspark_config(target: TargetConfig, draft: DraftSettings) -> HeadConfig:
    return derive_backbone(target, draft, anchor_drafts=True, markov=Markov(token_rank(target, draft)))


class MarkovHead(nn.Module):
    """A bigram model of low rank: `markov_w2` of a token's code is added to the next token's logits."""

    def __init__(self, vocab_size: int, rank: int) -> None:
        super().__init__()
        self.markov_w1 = nn.Embedding(vocab_size, rank, _weight=torch.empty(vocab_size, rank))
        self.markov_w2 = Linear(rank, vocab_size)


class ConfidenceHead(nn.Module):
    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.proj = nn.Linear(inputs, 1)


class DSparkHead(BlockHead):
    def __init__(self, config: HeadConfig, embedding: Tensor, vocabulary: Tensor | None = None) -> None:
        super().__init__(config, embedding, vocabulary)
        assert self.block.markov
        markov = self.block.markov
        self._markov = markov
        self.markov_head = MarkovHead(config.vocab_size, markov.rank)
        inputs = config.hidden_size + (markov.rank if markov.confidence_reads_token else 0)
        self.confidence_head = ConfidenceHead(inputs) if markov.confidence else None

    def initialize(self, generator: torch.Generator) -> None:
        """Initialize the weights.

        The bias starts at zero, so that tokens which training never meets do not get a random one.
        """
        super().initialize(generator)
        nn.init.zeros_(self.markov_head.markov_w2.weight)
        for weight in self.confidence_head.parameters() if self.confidence_head else ():
            nn.init.zeros_(weight)

    def logit_bias(self, previous: Tensor) -> tuple[Tensor, Tensor]:
        return self.markov_head.markov_w1(previous), self.markov_head.markov_w2.weight

    def scores(self, candidates: Candidates, previous: Tensor) -> Tensor:
        return candidates.logits + self.markov_head.markov_w2(self.markov_head.markov_w1(previous))

    def confidence(self, outputs: Tensor, previous: Tensor) -> Tensor | None:
        if self.confidence_head is None:
            return None
        # The weight is split, and the inputs are not joined, since several rows may share a token.
        proj = self.confidence_head.proj
        hidden = outputs.shape[-1]
        logit = F.linear(outputs, proj.weight[:, :hidden], proj.bias)
        if self._markov.confidence_reads_token:
            logit = logit + F.linear(self.markov_head.markov_w1(previous), proj.weight[:, hidden:])
        return logit[..., 0].float()

    def auxiliary_loss(self, drafts: ScoredDrafts) -> Tensor:
        """Return the binary cross-entropy of the confidence head on each draft's acceptance."""
        confidence = self.confidence(drafts.outputs, drafts.previous)
        if confidence is None:
            return super().auxiliary_loss(drafts)
        return F.binary_cross_entropy_with_logits(
            confidence, drafts.acceptance.clamp(max=1), reduction="none"
        )
