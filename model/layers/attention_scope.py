"""What the tokens of one pass may attend to: whole sequences, or the slots of a static cache."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from eagle3_mla.model.kernels.attention import KeyRanges, attention_after_prefix, packed_attention
from eagle3_mla.model.kernels.decoding.attention import VisibleSlots
from eagle3_mla.model.layers.prefixes import Prefixes
from eagle3_mla.model.layers.rope import Rope, Rotation


@dataclass(frozen=True)
class PackedScope:
    """Whole sequences side by side in a batch of one. Each is causal and sees only itself.

    With `prefixes`, a sequence's first tokens may be left out, and `lengths` counts the others.
    """

    lengths: tuple[int, ...]
    rotation: Rotation
    ranges: KeyRanges
    positions: Tensor  # [tokens]: of each token in its sequence
    prefixes: Prefixes | None = None

    @classmethod
    def of(cls, lengths: Sequence[int], rope: Rope, prefixes: Prefixes | None = None) -> "PackedScope":
        device = rope.frequency_bits.device
        starts = prefixes.shared if prefixes else [0] * len(lengths)
        spans = [(start, start + length) for start, length in zip(starts, lengths, strict=True)]
        positions = torch.cat([torch.arange(*span) for span in spans]).to(device, non_blocking=True)
        extents = torch.cat([torch.full((stop - start,), stop) for start, stop in spans]).to(
            device, non_blocking=True
        )
        rotation = rope(positions[None], extents[None])
        return cls(tuple(lengths), rotation, KeyRanges.causal(lengths, device), positions, prefixes)

    @classmethod
    def of_passes(
        cls, lengths: Sequence[Sequence[int]], shared: Sequence[Sequence[int]], rope: Rope
    ) -> Iterator["PackedScope"]:
        """Yield the scopes of passes that each layer runs in this order.

        Both arguments are those of `Prefixes`.
        """
        carried: WeakKeyDictionary[nn.Module, list[Tensor]] = WeakKeyDictionary()
        for new, old, following in zip(lengths, shared, [*shared[1:], [0]], strict=False):
            prefixes = Prefixes(tuple(old), tuple(new), following[0], carried)
            yield cls.of(new, rope, prefixes if any(old) or following[0] else None)

    @property
    def skipped_prefixes(self) -> Prefixes | None:
        """The prefixes, if this pass leaves any out."""
        return self.prefixes if self.prefixes and any(self.prefixes.shared) else None

    def to(self, device: torch.device) -> "PackedScope":
        rotation = self.rotation.to(device)
        ranges = self.ranges.to(device)
        return replace(self, rotation=rotation, ranges=ranges, positions=self.positions.to(device))

    def without_nan(self, x: Tensor) -> Tensor:
        """Replace NaN by 0 in attention's input. Masked attention would spread it to earlier, shared tokens.

        The residual stream keeps the NaN, so its own sample still fails.
        """
        return x.nan_to_num(0.0, torch.inf, -torch.inf) if self.prefixes else x

    def with_prefix(self, owner: nn.Module, *tensors: Tensor) -> list[Tensor]:
        """Return what attention reads of the tokens, with that of an earlier pass's prefix before it."""
        return self.prefixes.tables(owner, *tensors) if self.prefixes else list(tensors)

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        """Attend causally. All are [1, tokens, heads, width]; keys and values may have fewer heads."""
        if prefixes := self.skipped_prefixes:
            each = prefixes.sequences(keys, values)
            return torch.cat(
                [attention_after_prefix(queries[0, new], k[0], v[0], scale) for new, (k, v) in each]
            )[None]
        return packed_attention(queries[0], keys[0], values[0], scale, self.lengths, self.ranges)[None]


@dataclass(frozen=True)
class Ragged:
    """The layout of a ragged pass.

    Only some of a pass's [rows, tokens] are computed. They go through the layers packed, as [1, count].
    Attention alone works on whole rows. No computed token may attend to one that is left out.
    """

    places: Tensor  # [count]: of each packed token, among rows * tokens
    sources: Tensor  # [rows, tokens]: the packed token in each place. One that is left out gets any

    @classmethod
    def of(cls, places: Tensor, rows: int, tokens: int) -> "Ragged":
        order = torch.arange(len(places), device=places.device)
        return cls(places, places.new_zeros(rows * tokens).scatter_(0, places, order).view(rows, tokens))

    @property
    def computed(self) -> Tensor:
        """Whether each place [rows, tokens] holds a computed token."""
        every = torch.arange(self.sources.numel(), device=self.places.device)
        return self.places[self.sources] == every.view_as(self.sources)


@dataclass(frozen=True)
class CacheScope:
    """New tokens, [rows, tokens] of them, that are written to a cache and attend to its first slots."""

    rotation: Rotation
    rows: Tensor  # [rows, 1]: 0, 1, 2, ...
    slots: Tensor  # [rows, tokens]: where each token is written
    visible: VisibleSlots
    graph_safe: bool  # the pass may be recorded, so nothing in it may read the host
    ragged: Ragged | None = None

    @classmethod
    def of(
        cls,
        rotation: Rotation,
        start: Tensor,
        mask: Tensor,
        context: int,
        graph_safe: bool = False,
        ragged: Ragged | None = None,
    ) -> "CacheScope":
        """Build a scope. Every token sees the slots before `start` [rows].

        `mask` [rows, tokens, recent] says which it sees of the slots from `start` on. The tokens are
        written to the last of those.
        """
        rows, tokens, recent = mask.shape
        slots = start[:, None] + torch.arange(recent - tokens, recent, device=start.device)
        each = torch.arange(rows, device=start.device)[:, None]
        return cls(rotation, each, slots, VisibleSlots(start, mask, context), graph_safe, ragged)

    def to(self, device: torch.device) -> "CacheScope":
        parts = self.rotation.to(device), self.rows.to(device), self.slots.to(device), self.visible.to(device)
        ragged = self.ragged and Ragged(self.ragged.places.to(device), self.ragged.sources.to(device))
        return CacheScope(*parts, self.graph_safe, ragged)

    def packed(self, x: Tensor) -> Tensor:
        """Pack [rows, tokens, ...] into what goes through the layers."""
        return x if self.ragged is None else x.flatten(0, 1)[self.ragged.places][None]

    def in_rows(self, x: Tensor) -> Tensor:
        """Unpack what goes through the layers into [rows, tokens, ...]."""
        return x if self.ragged is None else x[0][self.ragged.sources]

    def narrowed(self, token: Tensor, rotation: Rotation) -> "CacheScope":
        """Return the scope for one `token` [rows] of each row, whose `rotation` is given."""
        at = (self.rows, token[:, None])
        visible = self.visible
        narrow = VisibleSlots(visible.start, visible.mask[at], visible.context)
        return CacheScope(rotation, self.rows, self.slots[at], narrow, self.graph_safe)

    def store(self, cache: Tensor, entries: Tensor) -> Tensor:
        """Write `entries` [rows, tokens, parts, groups, width] to a layer's cache; return the context."""
        cache[:, self.rows, :, self.slots] = entries
        return cache[..., : self.visible.context, :]


Scope = PackedScope | CacheScope


def causal(rows: int, tokens: int, device: torch.device) -> Tensor:
    """Return the `mask` of `CacheScope.of` for consecutive tokens: a lower triangle."""
    return torch.ones(tokens, tokens, dtype=torch.bool, device=device).tril().expand(rows, -1, -1)
