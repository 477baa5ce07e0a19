"""How much is drafted in a round."""

import math
from dataclasses import dataclass

from eagle3_mla.errors import UserError

_MAX_TOKENS = 1024  # the limit on the nodes verified, and on the nodes expanded while drafting


@dataclass(frozen=True)
class TreeShape:
    depth: int  # draft steps
    topk: int  # children of a node, and nodes expanded at each step; 1 is a chain
    tokens: int  # nodes verified, the root included
    # Of a chain's drafts only this many are verified, on average over the batch: the most confident ones.
    verified: float | None = None

    @classmethod
    def of(
        cls, depth: int = 3, topk: int = 1, tokens: int | None = None, verified: float | None = None
    ) -> "TreeShape":
        return cls(depth, topk, depth * topk + 1 if tokens is None else tokens, verified)

    def __post_init__(self) -> None:
        if self.depth < 1 or self.topk < 1:
            raise UserError(f"--depth and --topk must be at least 1, not {self.depth} and {self.topk}.")
        if self.lookahead > _MAX_TOKENS:
            raise UserError(f"--tree-tokens, and --depth times --topk, may be at most {_MAX_TOKENS}.")
        fewest = self.depth + 1
        most = 1 + self.topk + (self.depth - 1) * self.topk**2
        if not fewest <= self.tokens <= most:
            allowed = f"from {fewest} to {most}" if most > fewest else f"exactly {most}"
            raise UserError(
                f"--tree-tokens is {self.tokens}, but a tree with --depth {self.depth} and --topk "
                f"{self.topk} has {allowed} tokens, its root included."
            )
        if self.verified is not None and not 0 < self.verified < self.depth:
            raise UserError(
                f"--verify-drafts is {self.verified:g}, but must lie between 0 and --depth {self.depth}."
            )

    @property
    def is_plain_chain(self) -> bool:
        return self.topk == 1 and self.verified is None

    @property
    def mean_verified(self) -> float:
        """The tokens that the target reads for a request in a round, the root included."""
        return self.tokens if self.verified is None else 1 + self.verified

    def drafts_verified(self, requests: int) -> int:
        """Return the number of drafts that are verified in a batch of `requests`."""
        return math.ceil(round((self.mean_verified - 1) * requests, 6))

    def require_chain_if(self, sample_drafts: bool) -> None:
        if sample_drafts and self.topk > 1:
            raise UserError(f"Sampled drafts form a chain, as in vLLM and SGLang, but --topk is {self.topk}.")

    @property
    def lookahead(self) -> int:
        """Cache slots past a row's length that the target or the head may write in a round."""
        return max(self.tokens, (self.depth - 1) * self.topk)

    def __str__(self) -> str:
        if self.topk == 1:
            return f"chain of {self.depth}" + (f", verifying {self.verified:g}" if self.verified else "")
        return f"tree of {self.tokens} tokens, depth {self.depth}, top-{self.topk}"
