"""The training stage: from features to `head/`."""

from contextlib import nullcontext
from typing import Any

import torch
from accelerate import Accelerator

from eagle3_mla.acceptance import Acceptance
from eagle3_mla.data.batches import PackLimits
from eagle3_mla.data.features import FeatureStore, StoredFeatures
from eagle3_mla.data.samples import TokenStore
from eagle3_mla.data.stored_acceptance import stored_rounds
from eagle3_mla.model.devices import DTYPES, dtype_name
from eagle3_mla.model.head_files import load_head, save_head
from eagle3_mla.model.target.checkpoint import Checkpoint
from eagle3_mla.progress import progress, say
from eagle3_mla.recipe import Recipe
from eagle3_mla.train.checkpoints import Checkpoints, Progress
from eagle3_mla.train.feed import Feed
from eagle3_mla.train.initial_head import initial_head
from eagle3_mla.train.learner import Learner, step_means
from eagle3_mla.train.optimizers import build_optimizer, learning_rate_factor, peak_learning_rate

# Settings of `train` that change how a run is computed or watched, not what it learns.
_MEANS = {"dtype", "pack_tokens", "pack_rows", "recompute", "attention", "compile", "export_dtype"}
_MEANS |= {"save_every", "keep_checkpoints", "eval_samples"}


def run_checkpoints(recipe: Recipe, tokens: TokenStore) -> Checkpoints:
    meaning: dict[str, Any] = {"seed": recipe.seed, "the training tokens": tokens["train"].digest}
    meaning |= {f"draft.{key}": value for key, value in recipe.draft.model_dump().items()}
    meaning |= {f"train.{key}": value for key, value in recipe.train.model_dump(exclude=_MEANS).items()}
    return Checkpoints(recipe.checkpoints_dir, meaning, recipe.train.keep_checkpoints)


def train(recipe: Recipe, tokens: TokenStore, features: FeatureStore) -> None:
    settings, target, accelerator = recipe.train, Checkpoint(recipe.target.model), Accelerator()
    device, ranks = accelerator.device, accelerator.num_processes
    checkpoints = run_checkpoints(recipe, tokens)

    head = initial_head(recipe, target, tokens)
    feed = Feed(recipe, tokens, features, head.config, accelerator.process_index, ranks)
    total = feed.total_steps
    learner = Learner(head, target.ends().lm_head, settings, device)
    optimizer = build_optimizer(head, settings, learner.dtype)
    done = Progress(0, [0.0] * settings.ttt_steps, None)
    for path in checkpoints.all()[-1:]:
        done = checkpoints.progress(path)
        head.load_state_dict(load_head(path, target).state_dict())
        optimizer.load_state_dict(checkpoints.optimizer_state(path))
    model, optimizer = accelerator.prepare(learner, optimizer)
    say(f"Training: {total - done.step} of {total} steps to go, in {dtype_name(learner.dtype)}.")

    alpha, peak = (
        torch.tensor(done.alpha, device=device),
        peak_learning_rate(settings, head.config.hidden_size),
    )
    per_step = feed.tokens_per_step
    with progress("Training", round(total * per_step), "tokens", round(done.step * per_step)) as bar:
        for step, batch in enumerate(feed.batches(range(done.step, total)), done.step):
            for group in optimizer.param_groups:
                group["lr"] = peak * learning_rate_factor(step, total, settings)
            scales = batch.scales.to(device, non_blocking=True)
            sums: list[torch.Tensor] = []
            for pack in batch.packs:
                with nullcontext() if len(sums) == len(batch.packs) - 1 else accelerator.no_sync(model):
                    loss, pack_sums = model(pack.to(device), scales, alpha)
                    accelerator.backward(loss * ranks)  # gradients are averaged over the ranks
                sums.append(pack_sums)
            accelerator.clip_grad_norm_(model.parameters(), settings.max_grad_norm)
            optimizer.step()
            optimizer.zero_grad()
            means = step_means(accelerator.reduce(torch.stack(sums).sum(0), "sum"))
            alpha = means["alpha"]
            bar.advance(batch.tokens, f"loss {means['loss'][0]:.2f}")

            if ((step + 1) % settings.save_every == 0 or step + 1 == total) and accelerator.is_main_process:
                held_out = held_out_acceptance(learner, feed.held_out)
                positions = " ".join(f"{share:.0%}" for share in held_out.by_position)
                say(
                    f"Step {step + 1}/{total}: held-out acceptance length {held_out.length or 1:.3f}, "
                    f"by position {positions}."
                )
                checkpoints.save(head, optimizer, Progress(step + 1, alpha.tolist(), held_out.length))

    if accelerator.is_main_process:
        best = load_head(checkpoints.best(), target)
        save_head(best, recipe.head_dir, target.ends().embedding, DTYPES[settings.export_dtype])
        say(f"Head: {checkpoints.best().name} is in {recipe.head_dir}.")
    accelerator.end_training()


def held_out_acceptance(learner: Learner, source: StoredFeatures) -> Acceptance:
    settings = learner.settings
    samples, depth = range(min(len(source), settings.eval_samples)), settings.ttt_steps
    limits = PackLimits(settings.pack_tokens, settings.pack_rows)
    rounds = stored_rounds(learner.unroll, learner.teacher, source, samples, depth, limits)
    return Acceptance.of((gain for sample in rounds for gain in sample.gains), depth)
