"""The pilot's data: which parts it trains on, and which samples judge them. The first rank does this."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from eagle3_mla.atomic import atomic_folder
from eagle3_mla.console import human_bytes, say
from eagle3_mla.data.batches.schedule import Schedule, steps_in_epoch
from eagle3_mla.data.capture.sample_set import SampleSet
from eagle3_mla.data.capture.stage import missing_samples
from eagle3_mla.data.conversations.grouping import Numbers
from eagle3_mla.data.features.size import FeatureSize
from eagle3_mla.data.parts.nested import Pool
from eagle3_mla.data.parts.regenerated import RegeneratedPart
from eagle3_mla.data.prepare.stage import prepare_tokens
from eagle3_mla.data.regenerate.stage import Answers
from eagle3_mla.data.run_inputs import RunInputs
from eagle3_mla.data.stores.tokens import TokenStore, token_files
from eagle3_mla.errors import UserError
from eagle3_mla.model.machine import free_disk
from eagle3_mla.recipe.schema import Recipe, RunFolder
from eagle3_mla.serving_eval.report.difference import MIN_CONVERSATIONS

DEFAULT_SHARE = 1 / 8
_PARTS = 4  # each is half of the next
_MIN_PARTS = 3  # a line through two points would hide its errors


@dataclass(frozen=True)
class Parts:
    pool: Pool
    train: Sequence[Numbers]  # each part's samples in the pool, from the smallest part on
    held_out: Numbers
    captured: TokenStore  # the largest part, and the held-out samples
    epochs: float  # the passes that the recipe makes over its data, however it states them

    @property
    def labels(self) -> list[int]:
        return list(map(self.pool.labels_of, self.train))


def captured_tokens_dir(pilot: Recipe) -> Path:
    return RunFolder(pilot.run_dir / "captured").tokens_dir


def choose_parts(
    recipe: Recipe, pilot: RunInputs, share: float | None, layers: Sequence[int], overwrite: bool
) -> Parts:
    """Answer and tokenize what the pilot needs, and choose its parts. `layers` are those to be stored.

    Without a `share`, the default is halved until its features fit in the recipe's disk budget.
    """
    asked = share or DEFAULT_SHARE
    pool = _pool(recipe, pilot, asked, layers, overwrite)
    held_out = np.arange(min(len(pool.tokens["held_out"]), recipe.train.eval_samples))
    require_conversations(len(np.unique(pool.tokens["held_out"].conversations[held_out])), recipe)
    taken = asked
    while True:
        train = _nested(pool, taken)
        _require_growing_steps(recipe, pool, train, taken)
        captured = pool.write(captured_tokens_dir(pilot.recipe), {"train": train[-1], "held_out": held_out})
        need, room = _disk(recipe, pilot, captured, layers, is_default=share is None)
        if need <= room:
            break
        if share or len(_halves(pool, taken / 2)) < _MIN_PARTS:
            raise UserError(
                f"The pilot's features take {human_bytes(need)}, and {recipe.features_dir} has room for "
                f"{human_bytes(room)}. Lower --share or train.eval_samples, or set capture.dir to a larger "
                "disk." + (" capture.disk_gb limits the room too." if recipe.capture.disk_gb else "")
            )
        taken /= 2
    if taken < asked:
        say(f"The pilot takes --share {taken:g}, so that its features fit in {human_bytes(room)}.")
    return Parts(pool, train, held_out, captured, _epochs(recipe, pool))


def require_conversations(count: int, recipe: Recipe) -> None:
    if count < MIN_CONVERSATIONS:
        more = " or --share" if recipe.data.regenerate.self_prompts else ""
        raise UserError(
            f"A pilot needs {MIN_CONVERSATIONS} held-out conversations that no head has trained on, and has "
            f"{count}. Raise data.held_out or train.eval_samples{more}, or give data.eval_path."
        )


def _pool(recipe: Recipe, pilot: RunInputs, share: float, layers: Sequence[int], overwrite: bool) -> Pool:
    settings = recipe.data.regenerate
    if settings.backend != "none":
        part = RegeneratedPart(pilot, share)
        require_conversations(part.expected_held_out, recipe)
        return part.answer(Answers(RunInputs(recipe)), overwrite, layers if settings.record_features else ())
    files = token_files(recipe.tokens_dir)
    if files and not (pilot.recipe.tokens_dir.exists() or recipe.images_dir.exists()):
        with atomic_folder(pilot.recipe.tokens_dir) as scratch:  # they are made again if they are stale
            for path in files:
                shutil.copy(path, scratch)
    return Pool.whole(prepare_tokens(pilot), recipe.seed)


def _halves(pool: Pool, share: float) -> list[Numbers]:
    """Return the part with this share of the recipe's data, after the distinct ones that halving it gives."""
    parts = (pool.part(share * pool.whole_labels / 2**halvings) for halvings in reversed(range(_PARTS)))
    return list({pool.labels_of(part): part for part in parts}.values())


def _nested(pool: Pool, share: float) -> list[Numbers]:
    parts = _halves(pool, share)
    if len(parts) < _MIN_PARTS:
        count = len(np.unique(pool.tokens["train"].conversations[parts[-1]]))
        raise UserError(
            f"A share of {share:g} has {count:,} conversation(s) to train on, which do not make {_MIN_PARTS} "
            f"parts of different sizes. {'Raise --share, or add' if share < 1 else 'Add'} data."
        )
    return parts


def _require_growing_steps(recipe: Recipe, pool: Pool, parts: Sequence[Numbers], share: float) -> None:
    """Refuse parts that fill too few batches to differ in their steps.

    Most of what more data gains comes from the further steps. Heads of equal steps show none of that, so
    their curve is flat and its interval narrow, however much the full run would learn.
    """
    batch_labels = recipe.train.batch_labels
    schedule = Schedule(pool.tokens["train"], batch_labels, recipe.seed, recipe.train.span_labels)
    steps = [steps_in_epoch(schedule.labels_of(part), len(part), batch_labels) for part in parts]
    if len(set(steps)) >= _MIN_PARTS:
        return
    largest = schedule.labels_of(parts[-1])
    raise UserError(
        f"The pilot's parts would train for {', '.join(map(str, steps))} step(s) in each pass, which cannot "
        f"show what more steps gain. Its largest part has only {largest:,} supervised tokens. "
        f"{'Raise --share, add' if share < 1 else 'Add'} data, or lower train.batch_labels from "
        f"{batch_labels:,} to {max(largest // 2 ** (_PARTS - 1), 1):,} for the pilot and the run."
    )


def _disk(
    recipe: Recipe, pilot: RunInputs, captured: TokenStore, layers: Sequence[int], is_default: bool
) -> tuple[float, float]:
    """Return the bytes that these samples' features take, and the bytes that they may take."""
    config = pilot.target.config
    settings = recipe.capture
    size = FeatureSize.of(config.hidden_size, len(layers), settings.dtype, settings.fp8_aux)
    every = SampleSet.of(None, captured.splits).distinct()
    missing = missing_samples(pilot.recipe, pilot.target, captured.splits, layers)
    need, lacking = (
        each.in_sharing_order(config).stored_bytes(size, settings.shard_tokens) if each else 0
        for each in (every, missing)
    )
    if not missing:
        return need, need
    room = free_disk(recipe.features_dir) + need - lacking
    if is_default:
        room /= 2  # the run itself needs the rest
    if settings.mode == "rolling" and settings.disk_gb:
        room = min(room, settings.disk_gb * 1e9)
    return need, room


def _epochs(recipe: Recipe, pool: Pool) -> float:
    train = recipe.train
    if not train.steps:
        return train.epochs * recipe.capture.passes
    samples = pool.tokens["train"]
    scale = pool.whole_labels / int(samples.labels.sum())
    labels = Schedule(samples, train.batch_labels, recipe.seed, train.span_labels).labels_per_epoch
    return train.steps / steps_in_epoch(scale * labels, round(scale * len(samples)), train.batch_labels)
