"""The training-time test: several draft steps for every trained row of a pack, on the true tokens.

The head has one layer, and a row's later steps see only step-0 keys and its own. So an untrained row
needs its step-0 key and value and nothing else, and skipping the rest is exact.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from eagle3_mla.model.attention_kernels import Kernel
from eagle3_mla.model.head import Head
from eagle3_mla.model.rope import Rotation
from eagle3_mla.model.ttt_attention import Run, kernel_inputs, ttt_attention

_RECOMPUTED_TOKENS = 4096  # tokens whose step-0 activations exist at one time under recomputation


@dataclass(frozen=True)
class Pack:
    """Samples side by side, with no padding.

    Label i is the target's distribution one position after row i. So at step k, row i - k is fed the
    token that row i has at step 0, and is trained on label i, provided that both lie in one run.
    """

    next_tokens: Tensor  # [tokens]: at t, token t + 1
    aux: Tensor  # [tokens, aux layers * hidden]
    positions: Tensor  # [tokens], counted from each sample's start
    rows: Tensor  # [rows]: the tokens that are trained
    final: Tensor  # [rows, hidden]: the target's final state at each label
    weights: Tensor  # [steps, rows]: of each label at each step; 0 where it has no row
    runs: tuple[Run, ...]

    def map(self, change: Callable[[Tensor], Tensor]) -> "Pack":
        tensors = {field.name: getattr(self, field.name) for field in fields(self) if field.name != "runs"}
        changed: dict[str, Any] = {name: change(tensor) for name, tensor in tensors.items()}
        return replace(self, **changed)

    def to(self, device: torch.device) -> "Pack":
        return self.map(lambda tensor: tensor.to(device, non_blocking=True))


class Unroll:
    """`recompute` keeps only the inputs of each step, and computes the rest again in the backward pass."""

    def __init__(self, head: Head, kernel: Kernel, recompute: bool = False, compile: bool = False) -> None:
        self.head, self.kernel, self.recompute = head, kernel, recompute
        # The attention between these differs from pack to pack, so it stays outside the compiled parts.
        parts: tuple[Callable[..., Any], ...] = (_first_latents, _project_heads, _finish)
        self._first_latents, self._project_heads, self._finish = (
            torch.compile(part, dynamic=True) if compile else part for part in parts
        )

    def __call__(self, pack: Pack) -> Tensor:
        """What `lm_head` reads for each label at each step: [steps, rows, hidden]."""
        head = self.head
        saving = self.recompute and torch.is_grad_enabled()
        call: Callable[..., Any] = partial(checkpoint, use_reentrant=False) if saving else _call

        size = _RECOMPUTED_TOKENS if self.recompute else len(pack.aux)
        pieces = zip(
            pack.next_tokens.split(size), pack.aux.split(size), pack.positions.split(size), strict=True
        )
        states, latents = zip(*(call(self._first_latents, head, *piece) for piece in pieces), strict=True)
        first = kernel_inputs(self.kernel, *head.layer.self_attn.expand(torch.cat(latents)))

        state = torch.cat(states).index_select(0, pack.rows)
        tokens, positions = pack.next_tokens[pack.rows], pack.positions[pack.rows]
        own: tuple[tuple[Tensor, Tensor], ...] = ()
        outputs = []
        # The last k rows of a run have no label at step k. They are computed all the same: that costs less
        # than gathering the others, and no other row can see them.
        for step in range(len(pack.weights)):
            step_inputs = (pack.runs, tokens.roll(-step), positions + step, state, first, own, step > 0)
            output, state, own = call(self._step, *step_inputs)
            outputs.append(output.roll(step, 0))
        return torch.stack(outputs)

    def _step(
        self,
        runs: tuple[Run, ...],
        tokens: Tensor,
        positions: Tensor,
        state: Tensor,
        first: tuple[Tensor, Tensor],
        own: tuple[tuple[Tensor, Tensor], ...],
        adds_keys: bool,
    ) -> tuple[Tensor, Tensor, tuple[tuple[Tensor, Tensor], ...]]:
        attention = self.head.layer.self_attn
        queries, added = self._project_heads(self.head, tokens, state, self.head.rope(positions), adds_keys)
        own += added
        attended = ttt_attention(
            self.kernel, runs, attention.scale, queries, first, own, attention.shape.value_width
        )
        output, state = self._finish(self.head, state, attended)
        return output, state, own


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


def _first_latents(head: Head, tokens: Tensor, aux: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    state = head.project(aux)
    return state, head.layer.self_attn.latents(head.attention_input(tokens, state), head.rope(positions))


def _project_heads(
    head: Head, tokens: Tensor, state: Tensor, rotation: Rotation, with_keys: bool
) -> tuple[Tensor, tuple[tuple[Tensor, Tensor], ...]]:
    attention, x = head.layer.self_attn, head.attention_input(tokens, state)
    added = (attention.expand(attention.latents(x, rotation)),) if with_keys else ()
    return attention.queries(x, rotation), added


def _finish(head: Head, state: Tensor, attended: Tensor) -> tuple[Tensor, Tensor]:
    return head.finish(state, head.layer.self_attn.output(attended))
