"""Freeing what some runs do not use of a store.

A shard that they use in part is copied without its other samples, and deleted only once the copy is whole.
So after a kill at any point, every sample that was to be kept is still there. What cannot be read is
never taken for unused.
"""

import shutil
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from xxhash import xxh3_128_digest

from eagle3_mla.console import progress, warn
from eagle3_mla.data.capture.backends.interface import group_by_tokens
from eagle3_mla.data.capture.window_folder import window_name
from eagle3_mla.data.checked_lines import Line, body_of
from eagle3_mla.data.maintenance.store_contents import open_store, rolling_windows, shard_bytes
from eagle3_mla.data.regenerate.answer_store import answer_of, answered_rows, keyed_answers, shared_files
from eagle3_mla.data.regenerate.answers_check import ANSWERS, AnswersCheck
from eagle3_mla.data.stores.features import FeatureStore
from eagle3_mla.data.stores.locks import is_locked, lock, require_idle
from eagle3_mla.data.stores.run_samples import prepared_selection, store_folder, trained_selection
from eagle3_mla.data.stores.sample_keys import Keys, concat_keys
from eagle3_mla.data.stores.selections import Selection
from eagle3_mla.data.stores.shard_file import (
    Shard,
    ShardFile,
    remove_partial_files,
    remove_shard,
    shard_paths,
    write_shard,
)
from eagle3_mla.data.stores.tokens import SPLITS
from eagle3_mla.errors import Damaged, UserError
from eagle3_mla.recipe.run_record import find_origin
from eagle3_mla.recipe.schema import RunFolder

SelectionsByRun = Mapping[Path, Sequence[Selection]]  # by run


@dataclass(frozen=True)
class _KeptRows:
    """The rows of a shard that pruning keeps."""

    shard: Shard
    rows: np.ndarray
    shared: np.ndarray  # the first tokens that each of them has in common with the one before
    tokens: int  # their tokens that are not shared

    @classmethod
    def of(cls, store: FeatureStore, shard: Shard, rows: np.ndarray) -> "_KeptRows":
        if not len(rows):
            return cls(shard, rows, rows, 0)
        file = ShardFile(store.folder / shard.file, store.stamps)
        shared = np.minimum.reduceat(file.shared[: rows[-1] + 1], [0, *(rows[:-1] + 1)])
        return cls(shard, rows, shared, int((file.lengths[rows] - shared).sum()))

    @property
    def freed_bytes(self) -> int:
        return round(self.shard.size * (1 - self.tokens / self.shard.tokens))


@dataclass
class PruneResult:
    samples: int = 0
    answers: int = 0
    bytes: int = 0  # for a shard that is used in part, this is estimated from its share of the tokens


def prune(path: Path, keep: Sequence[Path], dry_run: bool = False) -> PruneResult:
    """Keep the samples and answers of the runs in these folders. A dry run only counts the others."""
    folder = open_store(path)[0]
    runs = [run.expanduser().resolve() for run in keep]
    freed = PruneResult()
    with nullcontext() if dry_run else lock(folder):
        store = open_store(folder)[1]
        if not dry_run:
            require_idle(folder, "capture", "regeneration")
        if store and (damaged := store.selections.damaged()):
            advice = (
                "It may list the samples of a run to keep, so nothing is pruned. "
                f"`eagle3-mla verify {folder} --repair` deletes it, and its run's next launch restores it."
            )
            raise Damaged(damaged[0], "is damaged", advice)
        kept = {run: _selections_of(store, run) if store else [] for run in runs}
        answers = {run: _answers_of(run) for run in runs}
        shared = {
            _answer_in(line) for file in shared_files(folder) for line in keyed_answers(file).valid_lines()
        }
        for run in runs:
            if store and not kept[run]:
                _require_no_lost_samples(store, run)
            if not kept[run] and shared.isdisjoint(answers[run]):
                cause = f"{run} uses nothing in {folder}" if run.is_dir() else f"There is no folder {run}"
                raise UserError(f"{cause}. --keep takes the output_dir of a run that uses the store.")
        if store:
            for run in _others_running(store, runs):
                problem = f"{run} is running on {store.folder}. Wait for it, stop it, or --keep it too."
                if not dry_run:
                    raise UserError(problem)
                warn(f"Pruning would be refused now: {problem}")
            _prune_features(store, kept, freed, dry_run)
        if unknown := [run for run in runs if shared and not _has_all_its_answers(run)]:
            warn(
                f"Every shared answer is kept, because those of {unknown[0]} are missing, unfinished, "
                "damaged or unverified. Run `eagle3-mla verify --repair` on it and then its recipe, and "
                "prune again."
            )
        else:
            _prune_answers(folder, set().union(*answers.values()), freed, dry_run)
    return freed


def _selections_of(store: FeatureStore, run: Path) -> list[Selection]:
    """Return the selections that a run last trained on, last captured and has prepared, in that order.

    Empty for a run that has nothing to do with this store.
    """
    recorded = store.selections.latest().get(run)
    found = [
        each for each in (trained_selection(store, run), recorded, prepared_selection(store, run)) if each
    ]
    if recorded or (run.is_dir() and store_folder(run).resolve() == store.folder.resolve() and found):
        return found
    return found if (store.index.find(_keys(found)) >= 0).any() else []


def _answers_of(run: Path) -> set[bytes]:
    return {xxh3_128_digest(body_of(answer_of(row))) for row in answered_rows(RunFolder(run).answers_file)}


def _answer_in(line: Line) -> bytes:
    """Return the digest of a shared line's answer, as `_answers_of` has it."""
    return xxh3_128_digest(line.body.partition(b'"answer": ')[2][:-1])


def _has_all_its_answers(run: Path) -> bool:
    """Return whether the run's own file shows all that it needs, or its record says that it needs none."""
    path = RunFolder(run).answers_file
    with suppress(UserError, OSError, LookupError, TypeError):
        if not path.parent.exists():
            origin = find_origin(str(run))
            return bool(origin and origin.recipe and origin.recipe["data"]["regenerate"]["backend"] == "none")
        manifest = ANSWERS.read(path.parent)
        check = AnswersCheck(path, manifest)
        return manifest["finished_bytes"] == path.stat().st_size and check.is_verifiable and not check.damage
    return False


def _require_no_lost_samples(store: FeatureStore, run: Path) -> None:
    """Refuse a run that has had tokens, if neither they nor the store's record of them can be read."""
    paths = RunFolder(run)
    had_tokens = paths.tokens_dir.exists() or paths.checkpoints_dir.exists()
    if had_tokens and not prepared_selection(store, run):
        raise UserError(
            f"The tokens of {run} are missing or damaged, and {store.folder} has no record of them, so "
            "nothing is pruned. Run `eagle3-mla prepare` on its recipe first."
        )


def _others_running(store: FeatureStore, runs: Sequence[Path]) -> list[Path]:
    others = {*store.selections.latest(), store.selections.owner} - set(runs)
    return sorted(run for run in others if run and is_locked(run / ".lock"))


def _prune_features(store: FeatureStore, kept: SelectionsByRun, freed: PruneResult, dry_run: bool) -> None:
    folder = store.folder
    index = store.index
    used = np.zeros(len(index), bool)
    positions = index.find(_keys([each for selections in kept.values() for each in selections]))
    used[positions[positions >= 0]] = True
    parts = zip(index.shards, np.split(used, index.starts[1:-1]), strict=False)
    kept_rows = [_KeptRows.of(store, shard, np.flatnonzero(rows)) for shard, rows in parts]
    changing = [each for each in kept_rows if len(each.rows) < len(each.shard.keys)]
    kept_windows = {window_name(run) for run in kept}
    if store.selections.owner in kept:
        kept_windows.add(window_name(None))
    old_windows = [window for window in rolling_windows(folder) if window.name not in kept_windows]
    freed.samples += int((~used).sum())
    freed.bytes += sum(each.freed_bytes for each in changing) + sum(map(shard_bytes, old_windows))
    if dry_run:
        return

    store.upgrade()
    _record_only(store, kept)
    remove_partial_files(folder)
    unused = [folder / each.shard.file for each in changing if not each.tokens]
    for path in (*unused, *(path for window in old_windows for path in shard_paths(window))):
        remove_shard(path)
    for window in old_windows:
        shutil.rmtree(window)
    _compact(store, [each for each in changing if each.tokens])
    store.refresh()
    store.index.file.replace(store.shards)


def _keys(selections: Sequence[Selection]) -> Keys:
    return concat_keys(each.keys(split) for each in selections for split in SPLITS)


def _record_only(store: FeatureStore, kept: SelectionsByRun) -> None:
    """Make the store know these selections and no others. A run's latest stays its latest."""
    known = store.selections.all()
    latest = store.selections.latest()
    for run, selections in kept.items():
        recorded = [each.digests for each in known if each.run == run]
        new = [each for each in selections if each.digests not in recorded]
        for each in (*new, *([latest[run]] if run in latest else [])):
            store.selections.add(run, each.digests, {split: each.keys(split) for split in SPLITS})
    wanted = [(run, each.digests) for run, selections in kept.items() for each in selections]
    store.selections.remove(lambda each: (each.run, each.digests) not in wanted)


def _compact(store: FeatureStore, kept_rows: Sequence[_KeptRows]) -> None:
    """Merge the kept rows into new shards, none of which is larger than the store's largest."""
    max_tokens = max((shard.tokens for shard in store.shards), default=0)
    with progress("Pruning", len(kept_rows), "shards") as bar:
        for indices in group_by_tokens([each.tokens for each in kept_rows], max_tokens):
            group = kept_rows[indices.start : indices.stop]
            samples = []
            for each in group:
                file = ShardFile(store.folder / each.shard.file, store.stamps)
                samples += [
                    file.read_from(shared, row, each.shard.keys)
                    for shared, row in zip(each.shared, each.rows, strict=True)
                ]
            written = write_shard(store.folder, samples, store.stamps[0])
            store.index.file.append([written])
            # A shard is named after its samples, so a killed prune may have left this very one in the group.
            for file_name in {each.shard.file for each in group} - {written.file}:
                remove_shard(store.folder / file_name)
            bar.advance(len(group))


def _prune_answers(folder: Path, kept: set[bytes], freed: PruneResult, dry_run: bool) -> None:
    for file in shared_files(folder):
        log = keyed_answers(file)
        unused = [len(line.text) for line in log.valid_lines() if _answer_in(line) not in kept]
        freed.answers += len(unused)
        freed.bytes += sum(unused)
        if unused and not dry_run:
            log.replace(line.body for line in log.valid_lines() if _answer_in(line) in kept)
            if not file.stat().st_size:
                file.unlink()
