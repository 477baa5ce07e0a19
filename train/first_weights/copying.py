"""First weights for heads that copy, since a reply often repeats its prompt or itself.

Row s holds the target's state at s beside token s + 1. So one layer can look up what followed a state like
the one that comes next, but gradient descent is slow to find that. Three fits set it up:

1. `fc` was fitted to predict, and forgets the state's own token. It is made to carry that token too.
2. A part of the latent becomes a key of the row's state, and the query is the best linear guess at the next
   row's key (canonical correlation).
3. The heads that use them bring the token of the row that they find, and `o_proj` is fitted to that.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from eagle3_mla.model.heads.base import Head
from eagle3_mla.model.heads.config import HeadConfig
from eagle3_mla.model.ttt.pack import Pack
from eagle3_mla.train.first_weights.algebra import normed, signed

_MATCH_SCORE = 12.0  # the attention score of a key that is just as guessed
_CARRIED_SIZE = 1.0  # of the token in the stream: a few times what its quietest directions hold
_MEAN_PENALTY = 100.0  # in place of a bias: keys and queries avoid the direction of their inputs' mean
_KEY_RIDGE, _VALUE_RIDGE = 1e-3, 1e-2
_CHUNK = 1024  # rows that are read, or that attend, at one time


@dataclass(frozen=True)
class LatentShares:
    """The first `token` numbers of the latent stand for its token, and the next `key` for its state."""

    token: int
    key: int

    @classmethod
    def of(cls, config: HeadConfig) -> "LatentShares | None":
        """None if the head is too small to copy."""
        shape = config.attention
        key = min(shape.nope_width, shape.kv_lora_rank // 4, config.hidden_size)
        room = min(shape.kv_lora_rank, shape.q_lora_rank or 0) - key
        token = min(room, shape.heads // 2 * shape.value_width, config.hidden_size)
        return cls(token, key) if min(token, key) > 0 else None


@torch.no_grad()
def start_copying(
    head: Head,
    shares: LatentShares,
    packs: Sequence[Pack],
    wanted: Callable[[Tensor], Tensor],
    device: torch.device,
    add_up: Callable[[Tensor], Tensor],
) -> None:
    """Add to a fitted start that has left the key's share free.

    `wanted` maps final states to the residual stream that would give them. The sums are in float64, so
    the result does not depend on how the packs are shared out among ranks.
    """
    reader, hidden = _Reader(head, device), head.config.hidden_size

    def moments_of(columns: Callable[[Pack, Tensor], list[Tensor]]) -> Tensor:
        sums = add_up(_moments(reader, packs, columns))
        return sums / sums[-1, -1].clamp(min=1e-12)

    moments = moments_of(
        lambda pack, rows: [
            reader.stream(pack, rows),
            reader.embedded(pack, rows - 1),
            reader.aux(pack, rows)[:, :hidden],
        ]
    )
    if not moments[-1, -1] > 0:
        return
    _, token = _canonical_pairs(moments[hidden:, hidden:], hidden, shares.key)
    # Among directions that are equally quiet, rounding would choose. A slight slope does so instead.
    slope = torch.linspace(0, 1e-5, hidden, dtype=torch.float64, device=device).diag()
    quiet = signed(torch.linalg.eigh(moments[:hidden, :hidden] + slope).eigenvectors[:, : shares.key])
    reader.fc[:, :hidden] += _CARRIED_SIZE * quiet @ token

    moments = moments_of(
        lambda pack, rows: [reader.attention_input(pack, rows - 1), reader.normed(reader.stream(pack, rows))]
    )
    code = head.layer().self_attn.kv_a_proj_with_mqa.weight[: shares.token].to(device, torch.float64)
    size = math.sqrt(((code @ moments[: 2 * hidden, : 2 * hidden]) * code).sum() / shares.token)
    if not size:
        return
    to_query, to_key = _canonical_pairs(moments, 2 * hidden, shares.key)
    # Each maps the attention's input to the token's numbers and then the key's, all of about unit size.
    queries, latents = (torch.cat([code / size, part]) for part in (to_query, F.pad(to_key, (hidden, 0))))

    sums = add_up(_value_moments(reader, packs, queries, latents, shares, wanted))
    gram, cross = sums.split([2 * shares.token, hidden], 1)
    gram.diagonal().add_(_VALUE_RIDGE * gram.diagonal().mean() + 1e-12)
    outputs = torch.linalg.solve(gram, cross).T
    head.fc.weight.copy_(reader.fc)
    _rewire(head, shares, queries.float().cpu(), latents.float().cpu(), outputs.float().cpu(), size)


class _Reader:
    """The start of a new head's forward pass, in float64 on the device. Its norms' weights are still 1."""

    def __init__(self, head: Head, device: torch.device) -> None:
        self.head, self.device, self.hidden = head, device, head.config.hidden_size
        self.fc = head.fc.weight.to(device, torch.float64)

    def normed(self, x: Tensor) -> Tensor:
        return normed(x, self.head)

    def aux(self, pack: Pack, rows: Tensor) -> Tensor:
        aux = pack.aux[rows].to(self.device, torch.float64).nan_to_num(0, 0, 0)
        return (
            self.normed(aux.unflatten(1, (-1, self.hidden))).flatten(1) if self.head.config.fc_norm else aux
        )

    def stream(self, pack: Pack, rows: Tensor) -> Tensor:
        return self.aux(pack, rows) @ self.fc.T

    def embedded(self, pack: Pack, rows: Tensor) -> Tensor:
        return self.normed(self.head.embedding[pack.next_tokens[rows]].to(self.device, torch.float64))

    def attention_input(self, pack: Pack, rows: Tensor) -> Tensor:
        return torch.cat([self.embedded(pack, rows), self.normed(self.stream(pack, rows))], 1)


def _moments(
    reader: _Reader, packs: Iterable[Pack], columns: Callable[[Pack, Tensor], list[Tensor]]
) -> Tensor:
    """The sums of all products among three states' worth of `columns` and the number 1.

    They run over the trained rows that have a row before them.
    """
    width = 3 * reader.hidden + 1
    sums = torch.zeros(width, width, dtype=torch.float64, device=reader.device)
    for pack in packs:
        follows = pack.positions[pack.rows] > 0
        x = F.pad(torch.cat(columns(pack, pack.rows[follows]), 1), (0, 1), value=1)
        sums.addmm_((x * pack.weights[0, follows, None].to(reader.device)).T, x)
    return sums


def _canonical_pairs(moments: Tensor, split: int, count: int) -> tuple[Tensor, Tensor]:
    """Maps of the columns before `split` and of those after it, whose `count` results agree best."""
    row, state, mean = slice(split), slice(split, -1), moments[-1]

    def root(part: slice) -> Tensor:
        square = moments[part, part].addr(mean[part], mean[part], alpha=_MEAN_PENALTY)
        square.diagonal().add_(_KEY_RIDGE)
        return torch.linalg.cholesky(square)

    solve, row_root, state_root = torch.linalg.solve_triangular, root(row), root(state)
    covariance = moments[row, state].addr(mean[row], mean[state], alpha=-1)
    whitened = solve(state_root, solve(row_root, covariance, upper=False).T, upper=False)
    squares, keys = torch.linalg.eigh(whitened @ whitened.T)
    squares, keys = squares.flip(0)[:count], keys.flip(1)[:, :count]
    keys = signed(keys) * (squares > 1e-6)  # a direction without correlation would be an accident too
    queries = whitened.T @ keys * squares.clamp(min=1e-6).rsqrt()
    return solve(row_root.T, queries, upper=True).T, solve(state_root.T, keys, upper=True).T


def _value_moments(
    reader: _Reader,
    packs: Iterable[Pack],
    queries: Tensor,
    latents: Tensor,
    shares: LatentShares,
    wanted: Callable[[Tensor], Tensor],
) -> Tensor:
    """The sums of a row's own and copied token numbers, by themselves and by what the stream lacks."""
    device, width = reader.device, 2 * shares.token
    sums = torch.zeros(width, width + reader.hidden, dtype=torch.float64, device=device)
    for pack in packs:
        asked, offered = [], []
        for rows in torch.arange(len(pack.aux)).split(_CHUNK):
            x = reader.attention_input(pack, rows)
            asked.append(reader.normed(x @ queries.T)[:, shares.token :])
            offered.append(reader.normed(x @ latents.T))
        query, (tokens, keys) = torch.cat(asked), torch.cat(offered).split([shares.token, shares.key], 1)
        for labels in torch.arange(len(pack.rows)).split(_CHUNK):
            rows = pack.rows[labels]
            last, first = (ends.to(device)[:, None] for ends in (rows, rows - pack.positions[rows]))
            slots = torch.arange(len(keys), device=device)
            scores = query[last[:, 0]] @ keys.T * (_MATCH_SCORE / shares.key)
            copied = scores.masked_fill_((slots < first) | (slots > last), -torch.inf).softmax(-1) @ tokens
            lacking = wanted(pack.final[labels].to(device, torch.float64)) - reader.stream(pack, rows)
            both = torch.cat([tokens[last[:, 0]], copied, lacking], 1)
            usable = both.isfinite().all(1)
            both, weights = both[usable], pack.weights[0, labels].to(device)[usable]
            sums.addmm_((both[:, :width] * weights[:, None]).T, both)
    return sums


def _rewire(
    head: Head, shares: LatentShares, queries: Tensor, latents: Tensor, outputs: Tensor, size: float
) -> None:
    """The first heads go on carrying a row's own token. As many after them carry the one that they find."""
    attention, shape = head.layer().self_attn, head.config.attention
    token, used = shares.token, shares.token + shares.key
    attention.q_a_proj.weight[:used] = size * queries
    attention.kv_a_proj_with_mqa.weight[:used] = size * latents
    # The rest of the query's latent is random. It gets the same size, or it would drown what was fitted.
    spare = attention.q_a_proj.weight[used:]
    spare.mul_(size / spare.norm(dim=1, keepdim=True))

    to_queries = attention.q_b_proj.weight.unflatten(0, (shape.heads, -1))[:, : shape.nope_width]
    expanding = attention.kv_b_proj.weight.unflatten(0, (shape.heads, -1))
    to_keys, to_values = expanding.split([shape.nope_width, shape.value_width], 1)
    spread = math.sqrt(shape.kv_lora_rank / used)  # what the latent's norm makes of unit size
    carriers = -(-token // shape.value_width)
    own, copying = slice(carriers), slice(carriers, 2 * carriers)
    expanding[:, :, :token] *= math.sqrt(used / token)  # the key's numbers now share that norm
    to_keys[:, :, token:used] = to_values[own, :, token:used] = 0

    gain = math.sqrt(_MATCH_SCORE / (shares.key * attention.scale * spread))
    for weights in (to_queries, to_keys):
        weights[copying] = 0
        weights[copying, : shares.key, token:used] = gain * torch.eye(shares.key)
    to_values[copying] = to_values[own]
    undone = torch.linalg.inv(spread * to_values[own].flatten(0, 1)[:token, :token])
    for first, part in zip((0, carriers * shape.value_width), outputs.split(token, 1), strict=True):
        attention.o_proj.weight[:, first : first + token] = part @ undone
