"""The acceptance of a greedy chain, worked out from captured features with no target to run.

A draft counts as accepted when it is the target's own best token. Where the text is the target's
greedy output, the rounds are exactly those of the decoder. Elsewhere the head is fed the text's token
in place of its accepted draft, so the figure is an estimate.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch

from eagle3_mla.data.batches.packing import Span, build_pack, depths
from eagle3_mla.data.batches.schedule import PackLimits, into_packs
from eagle3_mla.data.stores.features import FeatureSource
from eagle3_mla.model.kernels.linear import linear
from eagle3_mla.model.ttt.pack import Pack
from eagle3_mla.model.ttt.teacher import Teacher
from eagle3_mla.model.ttt.unroll import Unroll

_CHUNK_LOGITS = 1 << 23
_LIMITS = PackLimits(tokens=16384, rows=4096)


@dataclass(frozen=True)
class StoredRounds:
    """The rounds of one sample."""

    sample: int
    gains: list[int]  # tokens gained in each round, the target's own included
    contexts: list[int]  # tokens in the cache at each round
    labels: int
    greedy: int  # labels at which the text follows the target's best token
    outside: int  # labels whose best token the head cannot draft


def stored_rounds(
    unroll: Unroll,
    teacher: Teacher,
    source: FeatureSource,
    samples: Iterable[int],
    depth: int,
    limits: PackLimits = _LIMITS,
) -> Iterator[StoredRounds]:
    head, device = unroll.head, teacher.inside.device
    vocabulary = head.vocabulary.cpu().numpy()
    for index in samples:
        sample = source[index].sample
        positions = sample.label_positions
        if not len(positions):
            continue
        whole = Span(0, 0, len(positions))
        drafted, best = [], []
        for (span,) in into_packs([whole], [limits.tokens], limits):
            pack = build_pack(source, [Span(index, span.start, span.stop)], depth)
            assert pack is not None
            choices = _choices(unroll, teacher, pack.to(device))[:, -len(span) :]
            drafted.append(choices[:-1])
            best.append(choices[-1])
        wanted = np.concatenate(best)
        gains, contexts = _simulate_rounds(np.concatenate(drafted, 1) == wanted, positions)
        text = sample.tokens[positions + 1]
        greedy = np.where(wanted >= 0, vocabulary[wanted] == text, ~np.isin(text, vocabulary))
        yield StoredRounds(index, gains, contexts, len(positions), int(greedy.sum()), int((wanted < 0).sum()))


@torch.no_grad()
def _choices(unroll: Unroll, teacher: Teacher, pack: Pack) -> np.ndarray:
    """[steps + 1, labels]: the head's draft id at each step, then the target's best token.

    The last is a draft id too, or -1 if the token is outside the draft vocabulary.
    """
    dtype, head = teacher.inside.dtype, unroll.head
    with torch.autocast(pack.aux.device.type, dtype, enabled=dtype != torch.float32):
        outputs = unroll(pack).to(dtype)
    lm_head = head.lm_head.weight.to(dtype)
    size = max(_CHUNK_LOGITS // head.config.vocab_size, 1)
    chunks = []
    for output, final in zip(outputs.split(size, 1), pack.final.split(size), strict=True):
        labels = teacher(final, whole_vocabulary=True)
        assert labels.best_is_inside is not None
        best = labels.logits.max(-1).indices.where(labels.best_is_inside, -1)
        chunks.append(torch.cat([linear(output, lm_head).max(-1).indices, best[None]]))
    return torch.cat(chunks, 1).cpu().numpy()


def _simulate_rounds(hits: np.ndarray, positions: np.ndarray) -> tuple[list[int], list[int]]:
    """Each round's gain and context length. A round starts at the label where the one before ended.

    `hits` is [steps, labels]: whether the head's draft for that label, at that step, is the target's token.
    """
    same_reply = np.append(depths(positions)[1:] > 0, False)  # whether the next label is in the same reply
    gains, contexts, label = [], [], 0
    while label < len(positions):
        accepted = 0
        while accepted < len(hits) and hits[accepted, label + accepted] and same_reply[label + accepted]:
            accepted += 1
        gains.append(accepted + 1)
        contexts.append(int(positions[label]))
        label += accepted + 1
    return gains, contexts
