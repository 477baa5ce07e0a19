"""Train a recipe's head on really long samples: the yardstick for heads that were trained on short ones.

    python -m benchmarks.long_context.yardstick RECIPE output_dir=FOLDER [key=value ...] [--length 7680]

The recipe's training conversations are joined into chats of up to --length tokens, and the target is run on
each chat. A conversation stays a sample of its own, with the earlier ones of its chat as an unsupervised
prefix. So every step trains on the same replies as the recipe's own step, at positions from 0 to --length.
They are joined in the order of the first epoch, so that a step's samples share their prefix. The held-out
samples stay short, so the head is the last step's. `train.long_contexts` is off.
"""

import argparse
from collections.abc import Sequence

import numpy as np

from benchmarks.long_context.branches import BranchDecoder
from eagle3_mla.cli.api import load_recipe
from eagle3_mla.cli.pipeline.early_stages import run_to_tokens
from eagle3_mla.cli.pipeline.resolved_run import ResolvedRun
from eagle3_mla.console import progress
from eagle3_mla.data.batches.schedule import Schedule
from eagle3_mla.data.capture.stage import capture
from eagle3_mla.data.features.sample import Features
from eagle3_mla.data.stores.feature_identity import FeatureSettings
from eagle3_mla.data.stores.features import FEATURES, FeatureStore
from eagle3_mla.data.stores.prefixes import shared_lengths
from eagle3_mla.data.stores.sample_keys import keys_of
from eagle3_mla.data.stores.tokens import Sample, TokenStore, write_tokens
from eagle3_mla.model.devices import default_device
from eagle3_mla.model.target.loading import load_target
from eagle3_mla.model.target.tokenizer import Tokenizer
from eagle3_mla.train.stage import train


def joined(
    samples: Sequence[Sample], length: int, opening: int, closing: Sequence[int]
) -> list[list[Sample]]:
    """Return chats of consecutive samples, in which each sample begins with the earlier ones.

    Only a chat's first sample keeps its `opening` tokens. `closing` follows a reply's text.
    """
    chats: list[list[Sample]] = []
    before = np.empty(0, np.int32)
    for sample in samples:
        end = np.flatnonzero(sample.mask)[-1] + 1
        if not chats or len(before) + end - opening > length:
            chats.append([])
            before = sample.tokens[:opening]
        tokens = np.concatenate([before, sample.tokens[opening:end]])
        chats[-1].append(Sample(tokens, np.pad(sample.mask[opening:end], (len(before), 0))))
        before = np.concatenate(
            [tokens[:-1] if tokens[-1] == closing[0] else tokens, closing], dtype=np.int32
        )
    return chats


def chat_joints(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """Return the tokens that open a chat before the user's first turn, and those that follow a reply."""
    turns = [{"role": role, "content": "\0"} for role in ("user", "assistant", "user")]
    start, _, between, _ = tokenizer.apply_chat_template(turns, tokenize=False).split("\0")
    closing = tokenizer.apply_chat_template(turns[:2], tokenize=False).split("\0")[-1]
    opening = start.removesuffix(between.removeprefix(closing))
    return tokenizer.encode(opening, add_special_tokens=False), tokenizer.encode(
        closing, add_special_tokens=False
    )


def capture_chats(run: ResolvedRun, chats: Sequence[Sequence[Sample]], length: int) -> None:
    """Add the chats that the run's store lacks. Their states are computed as those of the benchmark are."""
    folder = run.recipe.features_dir
    if not FEATURES.path(folder).exists():
        FeatureStore.create(
            folder, FeatureSettings.of(run.recipe, run.target, run.stored_layers, default_device())
        )
    store = FeatureStore(folder)
    store.check_target(run.target)
    if not (missing := [chat for chat in chats if (store.index.find(keys_of(chat)) < 0).any()]):
        return
    target = load_target(run.target, store.settings.target_dtype)
    decoder = BranchDecoder(target, store.settings.aux_layers, (), length)
    with progress("Long chats", len(missing), "chats") as bar:
        for chat in missing:
            decoder.set_trunk(chat[-1].tokens)
            features = [
                Features(s, decoder.trunk_aux[shared : len(s.tokens)], decoder.trunk_final[s.label_positions])
                for s, shared in zip(chat, shared_lengths(chat), strict=True)
            ]
            store.write(keys_of(chat), features)
            bar.advance()


def train_yardstick(name: str, overrides: Sequence[str], length: int) -> None:
    fixed = ["train.long_contexts=0", "train.save_every=1000000000", "train.eval_every=null"]
    run = ResolvedRun(load_recipe(name, [*overrides, f"data.max_length={length}", *fixed]))
    recipe = run.recipe
    short = run_to_tokens(
        ResolvedRun(load_recipe(name, [*overrides, f"output_dir={recipe.run_dir / 'short'}"]))
    )
    samples = list(short["train"])
    opening, closing = chat_joints(run.tokenizer)
    if any(sample.tokens[: len(opening)].tolist() != opening for sample in samples):
        raise SystemExit("Only conversations with the template's own system prompt can be joined.")
    order = np.concatenate(Schedule(short["train"], recipe.train.batch_labels, recipe.seed).epoch(0)).tolist()
    chats = joined([samples[index] for index in order], length, len(opening), closing)
    long = dict(zip(order, (sample for chat in chats for sample in chat), strict=True))
    with write_tokens(recipe.tokens_dir) as writer:
        writer.details = short.details
        for index, sample in enumerate(samples):
            writer.add("train", long.get(index, sample))  # a sample without labels is in no step
        for sample in short["held_out"]:
            writer.add("held_out", sample)
        for split, each in short.splits.items():
            writer.record_conversations(split, each.conversations)
    tokens = TokenStore(recipe.tokens_dir)
    with run.kernels():
        capture_chats(run, chats, length)
        train(run, run.head_config, tokens, capture(recipe, tokens, run.stored_layers, False, run.target))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("recipe")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--length", type=int, default=7680)
    options = parser.parse_args()
    train_yardstick(options.recipe, options.overrides, options.length)


if __name__ == "__main__":
    main()
