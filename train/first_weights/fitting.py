"""The fitted start of a run: which batches it reads, and which fit a kind of head gets."""

import math
from collections.abc import Iterator
from functools import partial

import torch

from eagle3_mla.console import progress
from eagle3_mla.data.capture.modes import MakeRoom
from eagle3_mla.data.prepare.draft_vocabulary import count_tokens
from eagle3_mla.data.stores.tokens import TokenStore
from eagle3_mla.model.heads.base import Head
from eagle3_mla.model.heads.block import BlockHead
from eagle3_mla.model.heads.kinds import kind_of
from eagle3_mla.model.ttt.pack import Pack
from eagle3_mla.recipe import Recipe
from eagle3_mla.train.first_weights.blocks import fit_block_start
from eagle3_mla.train.first_weights.copying import LatentShares, start_copying
from eagle3_mla.train.first_weights.regression import fit_start, wanted_stream
from eagle3_mla.train.parallel.ranks import Ranks
from eagle3_mla.train.step.feed import Feed

_LABELS_PER_INPUT = 12  # the regression reads this many labels for each of its inputs
_KEPT_NUMBERS = 4e9  # the most numbers of states that are kept for the later fits, on all hosts together


def wants_fitted_start(recipe: Recipe) -> bool:
    draft = recipe.draft
    is_new = kind_of(draft).has_fitted_start and not draft.init_from
    return recipe.train.start == "fitted" and is_new and draft.output_head != "random"


def start_from_fit(
    head: Head, tokens: TokenStore, feed: Feed, ranks: Ranks, seed: int, make_room: MakeRoom
) -> None:
    """Fit on the run's first batches. Training still starts at the first batch. Every rank calls this."""
    config, schedule = head.config, feed.schedule
    labels = _LABELS_PER_INPUT * (len(config.aux_layers) * config.hidden_size + config.attention.kv_lora_rank)
    share_of_epoch = min(labels / schedule.labels_per_epoch, 1)
    steps = min(math.ceil(share_of_epoch * schedule.steps_per_epoch), feed.total_steps)
    counts = torch.from_numpy(count_tokens(tokens["train"], config.vocab_size))
    shares = LatentShares.of(config)
    kept: list[Pack] = []  # for the later fits, which should not capture again
    norm = head.norm.weight.detach().to(ranks.device, copy=True)  # the target's; `fit_start` rescales it
    with progress("Fitting the first weights", steps, "batches") as bar:

        def packs() -> Iterator[Pack]:
            room = _KEPT_NUMBERS
            for batch in feed.batches(range(steps), make_room, share=False):
                kept.extend(batch.packs if (shares or config.block) and room > 0 else ())
                room -= batch.tokens * (len(config.aux_layers) + 1) * config.hidden_size
                yield from batch.packs
                bar.advance()
                ranks.gather(None)  # a barrier: no rank may delete a rolling window that another still reads

        if isinstance(head, BlockHead):
            fit_block_start(head, counts, packs(), kept, ranks.device, ranks.add_up)
            return
        generator, width = torch.Generator().manual_seed(seed), shares.token if shares else None
        if fit_start(head, counts, packs(), ranks.device, ranks.add_up, generator, width) and shares:
            start_copying(head, shares, kept, partial(wanted_stream, norm), ranks.device, ranks.add_up)
