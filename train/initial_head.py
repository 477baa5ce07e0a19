"""The head that a run starts from."""

import json
from dataclasses import replace
from pathlib import Path

import torch

from eagle3_mla.data.samples import TokenStore
from eagle3_mla.data.vocabulary import (
    choose_vocabulary,
    count_tokens,
    coverage,
    draft_vocabulary_size,
    protected_tokens,
)
from eagle3_mla.errors import UserError
from eagle3_mla.model.head import Head
from eagle3_mla.model.head_config import HeadConfig, derive_head_config
from eagle3_mla.model.head_files import load_head, read_head_config
from eagle3_mla.model.head_vocabulary import with_vocabulary
from eagle3_mla.model.target.checkpoint import Checkpoint
from eagle3_mla.model.target.tokenizer import load_tokenizer, stop_tokens
from eagle3_mla.progress import say, warn
from eagle3_mla.recipe import Recipe
from eagle3_mla.recipe.origin import record_run


def head_config(recipe: Recipe, target: Checkpoint) -> HeadConfig:
    """From configs alone, so that a mistake shows before any long work."""
    draft = recipe.draft
    size = draft_vocabulary_size(draft.vocab_size, target.config.vocab_size)
    if not draft.init_from:
        return derive_head_config(target.config, size, draft.aux_layers, draft.fc_norm, draft.norm_output)
    config = read_head_config(draft.init_from, target)
    for key in ("aux_layers", "fc_norm", "norm_output"):
        wanted, kept = getattr(draft, key), getattr(config, key)
        if key in draft.model_fields_set and wanted not in (None, kept):
            raise UserError(
                f"draft.{key} is {json.dumps(wanted)}, but {draft.init_from} was trained with "
                f"{json.dumps(kept)}, which fine-tuning keeps. Set draft.{key} to that, or leave it out."
            )
    return replace(config, draft_vocab_size=size) if draft.new_vocabulary else config


def initial_head(recipe: Recipe, target: Checkpoint, tokens: TokenStore) -> Head:
    """In float32 on the CPU. Parameters that are not to be trained do not require a gradient."""
    draft, config = recipe.draft, head_config(recipe, target)
    counts = count_tokens(tokens["train"], config.vocab_size)

    def new_vocabulary() -> torch.Tensor:
        tokenizer = load_tokenizer(recipe.target.model, recipe.target.trust_remote_code)
        protected = protected_tokens(tokenizer, stop_tokens(recipe.target.model, tokenizer))
        return torch.from_numpy(choose_vocabulary(counts, config.draft_vocab_size, protected))

    resuming = draft.init_from is not None and Path(draft.init_from).parent == recipe.checkpoints_dir
    if not draft.init_from:
        head = _new_head(recipe, config, target, new_vocabulary())
    elif draft.new_vocabulary and not resuming:
        head = with_vocabulary(load_head(draft.init_from, target), new_vocabulary(), target.ends().lm_head)
    else:
        head = load_head(draft.init_from, target)
        asked = draft_vocabulary_size(draft.vocab_size, config.vocab_size)
        if draft.vocab_size != "auto" and asked != config.draft_vocab_size and not resuming:
            warn(
                f"Fine-tuning keeps the {config.draft_vocab_size:,} tokens of {draft.init_from}. Set "
                "draft.new_vocabulary=true for draft.vocab_size to take effect."
            )
    if not resuming:
        record_run(recipe)
    head.lm_head.requires_grad_(recipe.draft.output_head != "frozen")

    kept, held_out = head.vocabulary.numpy(), count_tokens(tokens["held_out"], config.vocab_size)
    unseen = f" and {coverage(held_out, kept):.1%} of the held-out ones" if held_out.any() else ""
    say(
        f"Vocabulary: {len(kept):,} of {config.vocab_size:,} tokens; coverage {coverage(counts, kept):.1%} "
        f"of the supervised training tokens{unseen}."
    )
    return head


@torch.no_grad()
def _new_head(recipe: Recipe, config: HeadConfig, target: Checkpoint, vocabulary: torch.Tensor) -> Head:
    ends = target.ends()
    head = Head(config, ends.embedding, vocabulary)
    head.initialize(torch.Generator().manual_seed(recipe.seed))
    if recipe.draft.output_head != "random":
        head.lm_head.weight.copy_(ends.lm_head[vocabulary])
        head.norm.weight.copy_(ends.norm)
    return head
