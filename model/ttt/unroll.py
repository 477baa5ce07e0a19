"""The training-time test (TTT): several draft steps for every trained row of a pack, on the true tokens.

`pack.py` says which token and which label a row has at each step.

A row's later steps see only step-0 keys and its own. So in the head's last layer, an untrained row needs
its step-0 key and value and nothing else, and skipping the rest is exact. Earlier layers, which only some
EAGLE heads have, run step 0 on every row.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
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
from eagle3_mla.model.ttt.attention import DistractorKeys, Keys, PackAttention, Viewers, token_indices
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
        self.attention_setting = attention
        # Attention and routed experts are not compiled, since their work differs from pack to pack.
        compiled: Callable[..., Any] = partial(torch.compile, dynamic=True) if compile else lambda part: part
        self._step_zero_entries = compiled(_step_zero_entries)
        self._queries_and_keys = compiled(_queries_and_keys)
        self._finish = _finish if head.config.experts else compiled(_finish)
        self.shared = SharedEntries()

    def __call__(self, pack: Pack) -> Tensor:
        """Return what `lm_head` reads, [steps, labels, hidden]. At [k, i] is step k's draft for label i."""
        head = self.head
        layers = range(len(head.layers))
        recomputes = self.recompute and torch.is_grad_enabled()
        call: Callable[..., Any] = partial(checkpoint, use_reentrant=False) if recomputes else _call
        like = pack.aux.new_empty(0, dtype=compute_dtype(head.fc.weight))  # gives the device and the dtype
        version = choose_attention(self.attention_setting, head.config.attention, pack, like)

        distractors = (
            self._distractor_keys(pack.distractors.excerpts, call, version) if pack.distractors else []
        )
        trained_rows = _rows_of(pack, pack.ranges, version, distractors)
        all_rows = trained_rows if len(layers) == 1 else _rows_of(pack, pack.samples, version, distractors)

        stream, earlier_keys, entries = self._step_zero(pack, call, all_rows)
        entries, stream = self.shared.join(pack, entries, stream.index_select(0, pack.own_rows))
        last_keys = _padded(trained_rows, _expand(head.layer(layers[-1]).self_attn, entries))
        step_zero_keys = [*earlier_keys, last_keys]  # for each layer

        tokens = pack.next_tokens[pack.rows]
        positions = pack.positions[pack.rows]
        own_keys: list[tuple[Keys, ...]] = [() for _ in layers]
        outputs = []
        # At step k, row i takes the token of row i + k and drafts for label i + k. So the tokens roll back by
        # k, and the outputs roll forward. The last k rows of a range then have no label, and land on labels
        # of weight 0. Computing them costs less than gathering the others, and no other row can see them.
        for step in range(len(pack.weights)):
            step_tokens = tokens.roll(-step)
            step_positions = positions + step
            if step:
                stream = head.enter(step_tokens, stream, step_positions)
            for index in layers if step else layers[-1:]:  # `_step_zero` has run the earlier layers
                inputs = step_tokens, step_positions, stream, step_zero_keys[index], own_keys[index]
                output, stream, own_keys[index] = call(self._layer, index, trained_rows, *inputs, step > 0)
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
            """Return the stream and the cache entries of layer `index`, computed `size` tokens at a time."""
            tokens = pack.of_own(pack.next_tokens).split(size)
            positions = pack.of_own(pack.positions).split(size)
            vectors = (pack.vectors_between(start, start + size) for start in range(0, len(stream), size))
            pieces = zip(tokens, stream.split(size), positions, vectors, strict=True)
            results = [call(self._entries, index, *piece) for piece in pieces]
            return [torch.cat(parts) if len(parts) > 1 else parts[0] for parts in zip(*results, strict=True)]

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
        """Run `_step_zero_entries` on a piece of the own tokens. Only the first layer reads the tokens."""
        if image_vectors is not None and index == 0:
            tokens = self.head.with_image_vectors(tokens, image_vectors)
        found: tuple[Tensor, Tensor] = self._step_zero_entries(self.head, index, tokens, stream, positions)
        return found

    def _layer(
        self,
        index: int,
        rows: _Rows,
        tokens: Tensor,
        positions: Tensor,
        stream: Tensor,
        step_zero_keys: Keys,
        own_keys: tuple[Keys, ...],
        adds_keys: bool,
    ) -> tuple[Tensor, Tensor, tuple[Keys, ...]]:
        """Run one layer at one step. Return the two results of `Head.finish`, and the rows' own keys.

        Every step but step 0 `adds_keys`: it appends its keys to the `own_keys` of the steps before it.
        """
        head = self.head
        mla = head.layer(index).self_attn
        rotation = head.rope(positions)
        queries, added = self._queries_and_keys(head, index, tokens, stream, rotation, adds_keys)
        own_keys += added
        distractors = rows.distractors[index] if rows.distractors else None
        if isinstance(mla, SparseMLA) and exceeds_top_k(mla.index.top_k, rows.ranges, own_keys, distractors):
            assert mla.indexer
            with torch.no_grad():
                x = head.attention_input(index, tokens, stream)
                index_queries = mla.indexer.queries(x, mla.query_latent(x), rotation)
            setting = self.attention_setting
            attended = sparse_ttt_attention(
                mla, rows.ranges, queries, index_queries, step_zero_keys, own_keys, distractors, setting
            )
        else:
            keys, values, _ = step_zero_keys
            own = [tensor for step in own_keys for tensor in (step.keys, step.values)]
            attended = rows.attention(
                queries, keys, values, own, mla.scale, mla.shape.value_width, distractors
            )
        output, stream = self._finish(head, index, stream, attended)
        return output, stream, own_keys


def _rows_of(
    pack: Pack, ranges: tuple[RowRange, ...], version: Version, distractor_keys: Sequence[Keys]
) -> _Rows:
    """Set up the attention of these rows. `distractor_keys` has an entry for each layer."""
    device = pack.aux.device
    attention = version(ranges, device)
    if not pack.distractors:
        return _Rows(ranges, attention)
    is_viewer = pack.distractors.seen_by[token_indices(ranges)]
    if not is_viewer.any():
        return _Rows(ranges, attention)
    viewers = Viewers.of(is_viewer, len(distractor_keys[0].keys), device)
    copies = pack.distractors.copies
    return _Rows(ranges, attention, [DistractorKeys(keys, viewers, copies) for keys in distractor_keys])


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


def _step_zero_entries(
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
    """Expand cache entries into keys. After an entry's latents comes the indexer's key, if any."""
    width = attention.shape.cache.width
    return Keys(*attention.expand(entries[..., :width]), entries[..., width:].detach().clone())


def _padded(rows: _Rows, keys: Keys) -> Keys:
    return Keys(*rows.attention.padded(keys.keys, keys.values), keys.index_keys)


def _queries_and_keys(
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
