"""The acceptance of a chain, worked out from captured features with no target to run.

In greedy decoding, a draft counts as accepted when it is the target's own best token. Where the text is
the target's greedy output, the rounds are exactly those of the decoder. Elsewhere the head is fed the
text's token in place of its accepted draft, so the figure is an estimate. At a temperature each draft has
a chance of being accepted, and the rounds are counted in expectation.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from eagle3_mla.data.batches.image_inputs import ImageInputs
from eagle3_mla.data.batches.packing import build_pack
from eagle3_mla.data.batches.schedule import PackLimits, into_packs
from eagle3_mla.data.batches.spans import Span, depths
from eagle3_mla.data.features.sample import FeatureSource
from eagle3_mla.model.decoding.sampling import GREEDY, Sampling
from eagle3_mla.model.draft_methods import DraftingPass
from eagle3_mla.model.kernels.linear import linear
from eagle3_mla.model.ttt.pack import Pack
from eagle3_mla.model.ttt.teacher import Teacher

_CHUNK_LOGITS = 1 << 23
_LIMITS = PackLimits(tokens=16384, rows=4096)


@dataclass(frozen=True)
class StoredDrafts:
    """What the head drafts for the labels of one sample."""

    sample: int
    positions: np.ndarray  # of the labels: the tokens in the cache at a round that starts there
    chances: np.ndarray  # [steps, labels]: that the draft for a label, made at that step, is accepted
    greedy: int  # labels at which the text follows the target's best token
    outside: int  # labels whose best token the head cannot draft
    first_image: int | None = None  # the position of the sample's first image vector

    @property
    def labels(self) -> int:
        return len(self.positions)

    @property
    def after_image(self) -> np.ndarray:
        """Whether each label's context holds an image."""
        return self.positions >= (np.inf if self.first_image is None else self.first_image)

    @property
    def gains(self) -> list[int]:
        """The tokens gained in each round of a greedy chain, the target's own included."""
        return (self.rounds(len(self.chances)).nonzero()[1] + 1).tolist()

    def rounds(self, depth: int) -> np.ndarray:
        """Return the chance [labels, depth + 1] that a round starts at a label and gains 1, 2, ... tokens.

        A round starts at the label where the one before ended.
        """
        same_reply = np.append(depths(self.positions)[1:] > 0, False)  # as the next label
        chances = np.pad(self.chances[:depth] * same_reply, ((0, 0), (0, depth)))
        onward = [np.ones(self.labels), *(chances[k, k : k + self.labels] for k in range(depth))]
        reaching = np.cumprod([*onward, np.zeros(self.labels)], 0)
        gaining = (reaching[:-1] - reaching[1:]).T
        starts = np.eye(1, self.labels + depth + 1)[0]
        for label, shares in enumerate(gaining):
            if starts[label]:
                starts[label + 1 : label + depth + 2] += starts[label] * shares
        return starts[: self.labels, None] * gaining


def stored_drafts(
    unroll: DraftingPass,
    teacher: Teacher,
    source: FeatureSource,
    samples: Iterable[int],
    depth: int,
    limits: PackLimits = _LIMITS,
    sampling: Sampling = GREEDY,
    images: ImageInputs | None = None,
) -> Iterator[StoredDrafts]:
    head = unroll.head
    device = teacher.inside.device
    vocabulary = head.vocabulary.cpu().numpy()
    for index in samples:
        features = {index: source[index]}
        sample = features[index].sample
        positions = sample.label_positions
        if not len(positions):
            continue
        whole = Span(0, 0, len(positions))
        chances = []
        best = []
        for (span,) in into_packs([whole], [limits.tokens], limits):
            pack = build_pack(features, [Span(index, span.start, span.stop)], depth, images)
            assert pack is not None
            found = _draft_chances(unroll, teacher, pack.to(device), sampling)
            chances.append(found[0][:, -len(span) :])
            best.append(found[1][-len(span) :])
        wanted = np.concatenate(best)
        text = sample.tokens[positions + 1]
        greedy = np.where(wanted >= 0, vocabulary[wanted] == text, ~np.isin(text, vocabulary))
        first_image = next(map(int, np.flatnonzero(sample.tokens < 0)), None)
        outside = int((wanted < 0).sum())
        yield StoredDrafts(index, positions, np.hstack(chances), int(greedy.sum()), outside, first_image)


@torch.no_grad()
def _draft_chances(
    unroll: DraftingPass, teacher: Teacher, pack: Pack, sampling: Sampling
) -> tuple[np.ndarray, np.ndarray]:
    """Return the drafts' chances [steps, labels], and the target's best token for each label.

    That token is a draft id, or -1 if it is outside the draft vocabulary.
    """
    dtype = teacher.inside.dtype
    head = unroll.head
    mixed = partial(torch.autocast, pack.aux.device.type, dtype, enabled=dtype != torch.float32)
    with mixed():
        outputs = unroll(pack).to(dtype)
    lm_head = head.lm_head.weight.to(dtype)
    size = max(_CHUNK_LOGITS // head.config.vocab_size, 1)
    chances = []
    best = []
    pieces = outputs.split(size, 1), pack.final.split(size), pack.next_tokens[pack.rows].split(size)
    for output, final, previous in zip(*pieces, strict=True):
        labels = teacher(final, whole_vocabulary=sampling.is_greedy)
        logits = linear(output, lm_head)
        with mixed():
            drafts = head.draft_logits(logits, output, previous)
        if sampling.is_greedy:
            assert labels.best_is_inside is not None
            best.append(labels.logits.max(-1).indices.where(labels.best_is_inside, -1))
            chances.append(drafts.max(-1).indices == best[-1])
            continue
        every = torch.cat([labels.logits, linear(final.to(dtype), teacher.outside)], -1)
        likeliest = every.argmax(-1)
        best.append(likeliest.where(likeliest < len(lm_head), -1))
        wanted = sampling.probabilities(every)[:, : len(lm_head)].expand_as(drafts)
        if sampling.sample_drafts:
            chances.append(wanted.minimum(sampling.tempered(drafts)).sum(-1).clamp(max=1))
        else:
            chances.append(wanted.gather(-1, drafts.max(-1, keepdim=True).indices)[..., 0])
    return torch.cat(chances, 1).float().cpu().numpy(), torch.cat(best).cpu().numpy()
