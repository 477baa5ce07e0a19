"""Ordinary decoding of a batch, one token a round, over buffers of a fixed size.

A round is one pass of the target for every busy row. The speculative decoder is a subclass: it replaces
`round`, and feeds its draft head the prompt through `after_chunk` and `after_prefill`.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import NoReturn

import torch
from torch import Tensor

from eagle3_mla.model.decoding.not_finite import NotFinite
from eagle3_mla.model.decoding.prompts import Prompts
from eagle3_mla.model.decoding.sampling import Sampling
from eagle3_mla.model.layers.attention_scope import CacheScope, Ragged, causal
from eagle3_mla.model.layers.cache import Cache
from eagle3_mla.model.layers.linear import prepack
from eagle3_mla.model.layers.rope import LongRope
from eagle3_mla.model.target.model import States, Target
from eagle3_mla.model.vision.image import Image

# `with phase(name):` marks a part of a round, so that a profiler can time it.
Phase = Callable[[str], AbstractContextManager[object]]

# A shared prefix gets a prefill pass of its own only if that saves this many tokens, a pass's own cost.
MIN_SAVED_TOKENS = 32
# A round gives this in place of a row's gain if its logits were not finite, so that no other read is needed.
NOT_FINITE = -1


@dataclass(frozen=True)
class Request:
    prompt: Sequence[int]
    max_new_tokens: int
    stream: int = 0  # requests with the same seed and stream draw the same random numbers
    images: Sequence[Image] = ()  # whose vectors the prompt's negative ids stand for


@dataclass(frozen=True)
class DecoderSettings:
    batch_size: int
    max_length: int  # of a prompt and its reply together
    stop_tokens: tuple[int, ...] = ()
    sampling: Sampling = Sampling()  # noqa: RUF009 (frozen)
    prefill_tokens: int = 512  # the most tokens in one pass of a prefill, over all its rows


class PlainDecoder:
    """A batched decoder without speculation.

    Each row of the batch has `length` tokens in its cache and one more, `last`, still to be fed.
    `remaining` is how many more tokens a row may generate. At 0 it is idle, and a round leaves it as it is.
    """

    def __init__(
        self, target: Target, settings: DecoderSettings, lookahead: int = 1, more_draws: int = 0
    ) -> None:
        """Allocate the buffers. `lookahead` is how many slots past a row's length a round may write."""
        prepack(target)
        self.target = target
        self.settings = settings
        self.lookahead = lookahead
        self.device = target.device
        self.capacity = settings.max_length + lookahead
        self.graph_safe = False  # `CudaGraphRounds` sets it: a round must then not read from the device
        self.phase: Phase = nullcontext
        self.aux_layers: tuple[int, ...] = ()
        rows = settings.batch_size
        self.cache = target.new_cache(rows, self.capacity)
        self.length = torch.zeros(rows, dtype=torch.long, device=self.device)
        self.last = torch.zeros_like(self.length)
        self.remaining = torch.zeros_like(self.length)
        self._finite = torch.ones(rows, dtype=torch.bool, device=self.device)  # the latest pass's logits
        # noise[row, p] holds the random numbers for the token after position p, and `more_draws` others.
        self.noise = torch.zeros(
            rows, self.capacity, settings.sampling.draws + more_draws, device=self.device
        )
        self.is_stop = torch.zeros(target.config.vocab_size, dtype=torch.bool, device=self.device)
        self.is_stop[[token for token in settings.stop_tokens if token < len(self.is_stop)]] = True

    def row_state(self) -> list[Tensor]:
        """Return every tensor that a round changes, apart from the cache slots past `length`."""
        return [self.length, self.last, self.remaining]

    def caches(self) -> list[Cache]:
        return [self.cache]

    def round(self, rows: int, context: int) -> Tensor:
        """Advance the first `rows` rows, attending over the first `context` cache slots.

        Row i of the result holds how many tokens it gained, or `NOT_FINITE`, and then those tokens.
        """
        length = self.length[:rows]
        mask = causal(rows, 1, self.device)
        tokens, _ = self.verify(self.last[:rows, None], length[:, None], mask, context)
        gained = self.commit(tokens, torch.ones_like(length))
        return torch.cat([gained[:, None], tokens], 1)

    def verify(
        self, tokens: Tensor, positions: Tensor, mask: Tensor, context: int, ragged: Ragged | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the target's choice after each of `tokens`, and their aux states. See `target_pass`."""
        logits, aux, scope = self.target_pass(tokens, positions, mask, context, ragged)
        noise = scope.packed(self.noise[: len(tokens), :, 0].gather(1, positions))
        return scope.in_rows(self.settings.sampling.choose(logits, noise)), aux

    def target_pass(
        self, tokens: Tensor, positions: Tensor, mask: Tensor, context: int, ragged: Ragged | None = None
    ) -> tuple[Tensor, Tensor, CacheScope]:
        """Return the logits after each of `tokens` [rows, count], their aux states, and the pass's scope.

        `mask` [rows, count, count] says which of these tokens each one attends to, besides the cached ones.
        In a `ragged` pass the logits are packed.
        """
        rows = len(tokens)
        target = self.target
        scope = CacheScope.of(
            target.rope(positions), self.length[:rows], mask, context, self.graph_safe, ragged
        )
        with self.phase("verify"):
            states = target(scope.packed(tokens), scope, self.cache.rows(slice(rows)), self.aux_layers)
            logits = target.lm_head(states.final)
        self._finite[:rows].copy_(scope.in_rows(_are_finite(logits)).all(1))
        return logits, scope.in_rows(states.aux), scope

    def commit(self, tokens: Tensor, count: Tensor) -> Tensor:
        """Append each row's first `count` tokens, up to a stop token or its limit.

        Returns how many, or `NOT_FINITE` for a row whose logits in the latest pass were not finite.
        """
        rows = len(tokens)
        before_stop = (self.is_stop[tokens].cumsum(1) == 0).sum(1)
        gained = count.minimum(before_stop + 1).minimum(self.remaining[:rows])
        self.length[:rows].add_(gained)
        self.last[:rows].copy_(tokens.gather(1, (gained[:, None] - 1).clamp(min=0))[:, 0])
        self.remaining[:rows].sub_(gained).mul_(gained <= before_stop)
        return gained.where(self._finite[:rows], NOT_FINITE)

    def start(self, first_row: int, requests: Sequence[Request]) -> list[int]:
        """Prefill consecutive rows, a chunk at a time. Returns the first token of each reply."""
        rows = slice(first_row, first_row + len(requests))
        vectors = [self.image_vectors(row, request) for row, request in enumerate(requests, first_row)]
        prompts = Prompts.of([request.prompt for request in requests], vectors, self.device)
        self.length[rows] = torch.tensor([len(request.prompt) for request in requests])
        length = self.length[rows]
        for row, request in enumerate(requests, first_row):
            noise = self.settings.sampling.noise(request.stream, request.max_new_tokens, self.noise.shape[2])
            self.noise[row, len(request.prompt) - 1 :][: len(noise)] = noise

        end = prompts.tokens.shape[1] - 1
        chunk = max(self.settings.prefill_tokens // len(requests), 1)
        each = torch.arange(len(requests), device=self.device)
        shared = self._prefill_shared_start(first_row, requests, prompts)
        # The states of each prompt's last token, taken from the last chunk that the prompt reaches.
        aux = torch.zeros((), dtype=self.target.dtype, device=self.device)
        final = aux
        for begin in range(shared, end, chunk):
            stop = min(begin + chunk, end)
            states = self._prefill_chunk(rows, prompts, begin, stop)
            nearest_end = (length - 1 - begin).clamp(0, stop - begin - 1)
            reaches_chunk = length[:, None] > begin
            aux = states.aux[each, nearest_end].where(reaches_chunk, aux)
            final = states.final[each, nearest_end].where(reaches_chunk, final)

        logits = self.target.lm_head(final)
        if not _are_finite(logits).all():
            self.raise_not_finite()
        first = self.settings.sampling.choose(logits, self.noise[rows][each, length - 1, 0])
        limits = torch.tensor([request.max_new_tokens for request in requests], device=self.device)
        self.last[rows] = first
        self.remaining[rows] = (limits - 1) * ~self.is_stop[first]
        self.after_prefill(rows, aux, end)
        return first.tolist()

    def image_vectors(self, row: int, request: Request) -> Tensor | None:
        """Return the `prompt_vectors` of the request that starts in `row`."""
        return prompt_vectors(self.target, request)

    def _prefill_shared_start(self, first_row: int, requests: Sequence[Request], prompts: Prompts) -> int:
        """Prefill the prompts' common prefix, such as a system prompt, only once. Returns its length."""
        shortest = min(len(request.prompt) for request in requests)
        agree = (prompts.tokens[:, :shortest] == prompts.tokens[0, :shortest]).all(0)
        # One less, because a drafter caches each state together with the next token, which must agree too.
        shared = int(agree.cumprod(0).sum()) - 1
        # LongRoPE's rotation depends on the prompt's length, so equal prefixes may have different keys.
        by_length = isinstance(self.target.config.rope.scaling, LongRope)
        if by_length or shared * (len(requests) - 1) < MIN_SAVED_TOKENS:
            return 0
        for begin in range(0, shared, self.settings.prefill_tokens):
            stop = min(begin + self.settings.prefill_tokens, shared)
            self._prefill_chunk(slice(first_row, first_row + 1), prompts.first(), begin, stop)
        for row in range(first_row + 1, first_row + len(requests)):
            self.copy_slots(first_row, row, shared)
        return shared

    def _prefill_chunk(self, rows: slice, prompts: Prompts, begin: int, stop: int) -> States:
        tokens, vectors = prompts.between(begin, stop)
        positions = torch.arange(begin, stop, device=self.device).expand(len(tokens), -1)
        mask = causal(len(tokens), stop - begin, self.device)
        rotation = self.target.rope(positions, self.length[rows, None])
        scope = CacheScope.of(rotation, positions[:, 0], mask, stop)
        states = self.target(tokens, scope, self.cache.rows(rows), self.aux_layers, vectors)
        next_tokens, next_vectors = prompts.between(begin + 1, stop + 1)
        self.after_chunk(rows, next_tokens, states.aux, positions[:, 0], stop, next_vectors)
        return states

    def after_chunk(
        self,
        rows: slice,
        next_tokens: Tensor,
        aux: Tensor,
        start: Tensor,
        context: int,
        next_vectors: Tensor | None,
    ) -> None:
        """Let a subclass read the `aux` states of each prefill chunk, from `start` up to `context`.

        `next_vectors` has a row for each negative id of `next_tokens`, and is None if there is none.
        """

    def after_prefill(self, rows: slice, aux: Tensor, context: int) -> None:
        """Let a subclass read the `aux` states of each prompt's last token, once `last` is chosen."""

    def raise_not_finite(self) -> NoReturn:
        """Clear the caches first: a NaN in a masked slot would spoil every later request."""
        for cache in self.caches():
            for block in cache.blocks:
                block.zero_()
        raise NotFinite.of(self.target, self.target.dtype)

    def release(self, row: int, last_row: int, slots: int) -> None:
        """Free `row`. The last busy row moves there with its `slots` cached tokens, to leave no gap."""
        if row != last_row:
            for tensor in (*self.row_state(), self.noise):
                tensor[row] = tensor[last_row]
            self.copy_slots(last_row, row, slots)
        self.length[last_row] = 0
        self.remaining[last_row] = 0

    def copy_slots(self, source: int, destination: int, slots: int) -> None:
        """Copy everything that is cached for the first `slots` tokens of one row to another row."""
        for cache in self.caches():
            cache.move_row(source, destination, slots)


def prompt_vectors(target: Target, request: Request) -> Tensor | None:
    """Return a vector for each negative id in the request's prompt, on the host."""
    if not request.images:
        return None
    assert target.tower
    return target.tower.vectors(request.images, stop=sum(token < 0 for token in request.prompt))


def _are_finite(logits: Tensor) -> Tensor:
    """Return whether each token's logits [..., vocabulary] can be chosen from. A NaN shows in the maximum."""
    return logits.amax(-1).isfinite()
