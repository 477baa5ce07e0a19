"""The training-time test: several draft steps for every trained row of a pack, on the true tokens.

A row's later steps see only step-0 keys and its own. So in the head's last layer, an untrained row needs
its step-0 key and value and nothing else, and skipping the rest is exact. Earlier layers, which only some
EAGLE heads have, run step 0 on every row.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from eagle3_mla.model.heads.base import Head
from eagle3_mla.model.kernels.linear import compute_dtype
from eagle3_mla.model.layers.mla import MLA
from eagle3_mla.model.layers.rope import Rotation
from eagle3_mla.model.layers.sparse_mla import SparseMLA
from eagle3_mla.model.ttt.attention import DistractorKeys, Keys, PackAttention, Viewers, tokens_of
from eagle3_mla.model.ttt.kernel_choice import Version, choose_attention
from eagle3_mla.model.ttt.pack import Pack, RowRange
from eagle3_mla.model.ttt.shared_entries import SharedEntries
from eagle3_mla.model.ttt.sparse_attention import exceeds_top_k, sparse_ttt_attention

RECOMPUTED_TOKENS = 4096  # tokens whose step-0 activations exist at one time under recomputation


@dataclass(frozen=True)
class _Rows:
    """The tokens of a pack that a layer runs on, and the attention that was set up for them."""

    ranges: tuple[RowRange, ...]
    attention: PackAttention
    distractors: Sequence[DistractorKeys] = ()  # for each layer, if any of the rows sees them


class Unroll:
    """An autoregressive head's training pass. `attention` is the recipe's `train.attention`.

    `recompute` keeps only the inputs of each step, and computes the rest again in the backward pass.
    """

    def __init__(
        self, head: Head, recompute: bool = False, compile: bool = False, attention: str = "auto"
    ) -> None:
        self.head = head
        self.recompute = recompute
        self.attention = attention
        # Attention and routed experts are not compiled, since their work differs from pack to pack.
        compiled: Callable[..., Any] = partial(torch.compile, dynamic=True) if compile else lambda part: part
        self._first_entries = compiled(_first_entries)
        self._project_heads = compiled(_project_heads)
        self.shared = SharedEntries()
        self._finish = _finish if head.config.experts else compiled(_finish)

    def __call__(self, pack: Pack) -> Tensor:
        """Return what `lm_head` reads for each label at each step: [steps, rows, hidden]."""
        head = self.head
        layers = range(len(self.head.layers))
        saving = self.recompute and torch.is_grad_enabled()
        call: Callable[..., Any] = partial(checkpoint, use_reentrant=False) if saving else _call
        like = pack.aux.new_empty(0, dtype=compute_dtype(head.fc.weight))
        version = choose_attention(self.attention, head.config.attention, pack, like)

        far = self._distractor_keys(pack.distractors.excerpts, call, version) if pack.distractors else []

        def rows_of(ranges: tuple[RowRange, ...]) -> _Rows:
            rows = _Rows(ranges, version(ranges, like.device))
            if not pack.distractors or not (sees := pack.distractors.seen_by[tokens_of(ranges)]).any():
                return rows
            viewers = Viewers.of(sees, len(far[0].keys), like.device)
            copies = pack.distractors.copies
            return replace(rows, distractors=[DistractorKeys(keys, viewers, copies) for keys in far])

        trained = rows_of(pack.ranges)
        every = trained if len(layers) == 1 else rows_of(pack.samples)
        stream, earlier, entries = self._step_zero(pack, call, every)
        entries, stream = self.shared.join(pack, entries, stream.index_select(0, pack.own_rows))
        first = [*earlier, _padded(trained, _expand(head.layer(layers[-1]).self_attn, entries))]
        tokens = pack.next_tokens[pack.rows]
        positions = pack.positions[pack.rows]
        own: list[tuple[Keys, ...]] = [() for _ in layers]
        outputs = []
        # The last k rows of a range have no label at step k. They are computed all the same: that costs less
        # than gathering the others, and no other row can see them.
        for step in range(len(pack.weights)):
            step_tokens = tokens.roll(-step)
            step_positions = positions + step
            if step:
                stream = head.enter(step_tokens, stream, step_positions)
            for index in layers if step else layers[-1:]:
                inputs = (
                    index,
                    trained,
                    step_tokens,
                    step_positions,
                    stream,
                    first[index],
                    own[index],
                    step > 0,
                )
                output, stream, own[index] = call(self._layer, *inputs)
            outputs.append(output.roll(step, 0) if step else output)
        return torch.stack(outputs)

    def _distractor_keys(self, excerpts: Pack, call: Callable[..., Any], version: Version) -> list[Keys]:
        """Return each layer's keys of the distractors. In earlier layers an excerpt attends to itself."""
        rows = _Rows(excerpts.ranges, version(excerpts.ranges, excerpts.aux.device))
        _, earlier, entries = self._step_zero(excerpts, call, rows)
        shape = self.head.config.attention
        unpadded = [
            Keys(keys[..., : shape.key_width], values[..., : shape.value_width], index_keys)
            for keys, values, index_keys in earlier
        ]
        return [*unpadded, _expand(self.head.layer(len(earlier)).self_attn, entries)]

    def _step_zero(
        self, pack: Pack, call: Callable[..., Any], rows: _Rows
    ) -> tuple[Tensor, list[Keys], Tensor]:
        """Run step 0 on the own tokens, as far as the last layer's cache entries.

        Return the stream that enters the last layer, the keys of the layers before it, and those entries.
        The layers before the last run on `rows`. With such layers, a pack must share no tokens.
        """
        head = self.head
        stream = pack.aux
        size = RECOMPUTED_TOKENS if self.recompute else len(stream)

        def entries_in(index: int, stream: Tensor) -> list[Tensor]:
            pieces = (
                x.split(size) for x in (pack.of_own(pack.next_tokens), stream, pack.of_own(pack.positions))
            )
            vectors = (pack.vectors_between(start, start + size) for start in range(0, len(stream), size))
            done = (call(self._entries, index, *piece) for piece in zip(*pieces, vectors, strict=True))
            return [torch.cat(part) if len(part) > 1 else part[0] for part in zip(*done, strict=True)]

        earlier: list[Keys] = []
        stream, entries = entries_in(0, stream)
        for index in range(len(head.layers) - 1):
            earlier.append(_padded(rows, _expand(head.layer(index).self_attn, entries)))
            inputs = (index, rows, pack.next_tokens, pack.positions, stream, earlier[-1])
            _, stream, _ = call(self._layer, *inputs, (), False)
            stream, entries = entries_in(index + 1, stream)
        return stream, earlier, entries

    def _entries(
        self, index: int, tokens: Tensor, stream: Tensor, positions: Tensor, image_vectors: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Run `_first_entries` on a piece of the own tokens. Only the first layer reads the tokens."""
        if image_vectors is not None and index == 0:
            tokens = self.head.with_image_vectors(tokens, image_vectors)
        found: tuple[Tensor, Tensor] = self._first_entries(self.head, index, tokens, stream, positions)
        return found

    def _layer(
        self,
        index: int,
        rows: _Rows,
        tokens: Tensor,
        positions: Tensor,
        stream: Tensor,
        first: Keys,
        own: tuple[Keys, ...],
        adds_keys: bool,
    ) -> tuple[Tensor, Tensor, tuple[Keys, ...]]:
        """Return what `Head.finish` does, and the rows' `own` keys, with this step's if it `adds_keys`."""
        head = self.head
        mla = self.head.layer(index).self_attn
        rotation = self.head.rope(positions)
        queries, added = self._project_heads(head, index, tokens, stream, rotation, adds_keys)
        own += added
        distractors = rows.distractors[index] if rows.distractors else None
        if isinstance(mla, SparseMLA) and exceeds_top_k(mla.index.top_k, rows.ranges, own, distractors):
            assert mla.indexer
            with torch.no_grad():
                x = head.attention_input(index, tokens, stream)
                index_queries = mla.indexer.queries(x, mla.query_latent(x), rotation)
            attended = sparse_ttt_attention(
                mla, rows.ranges, queries, index_queries, first, own, distractors, self.attention
            )
        else:
            later = [tensor for step in own for tensor in (step.keys, step.values)]
            attended = rows.attention(
                queries, first.keys, first.values, later, mla.scale, mla.shape.value_width, distractors
            )
        output, stream = self._finish(head, index, stream, attended)
        return output, stream, own


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


def _first_entries(
    head: Head, index: int, tokens: Tensor, stream: Tensor, positions: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the stream and a layer's step-0 cache entries.

    For the first layer, `stream` is still the target's aux states.
    """
    if index == 0:
        stream = head.enter(tokens, head.project(stream), positions)
    x = head.attention_input(index, tokens, stream)
    return stream, head.layer(index).self_attn.cache_entries(x, head.rope(positions))


def _expand(attention: MLA, entries: Tensor) -> Keys:
    width = attention.shape.cache.width
    return Keys(*attention.expand(entries[..., :width]), entries[..., width:].detach().clone())


def _padded(rows: _Rows, keys: Keys) -> Keys:
    return Keys(*rows.attention.padded(keys.keys, keys.values), keys.index_keys)


def _project_heads(
    head: Head, index: int, tokens: Tensor, stream: Tensor, rotation: Rotation, with_keys: bool
) -> tuple[Tensor, tuple[Keys, ...]]:
    attention = head.layer(index).self_attn
    x = head.attention_input(index, tokens, stream)
    if not with_keys:
        return attention.queries(x, rotation), ()
    keys, values, index_keys = _expand(attention, attention.cache_entries(x, rotation))
    return attention.queries(x, rotation), (Keys(keys, values.contiguous(), index_keys),)


def _finish(head: Head, index: int, stream: Tensor, attended: Tensor) -> tuple[Tensor, Tensor]:
    return head.finish(index, stream, head.layer(index).self_attn.output(attended))
