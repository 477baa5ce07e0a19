"""Verifying answers, tokens and features."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from eagle3_mla.checksums import file_checksum, verify_files
from eagle3_mla.cli.verify.part import Part, size_of
from eagle3_mla.data.capture.store_contents import windows
from eagle3_mla.data.migrations.shards import write_checksums
from eagle3_mla.data.regenerate.answer_store import (
    checked_line,
    shared_files,
    sound_line,
    whole_lines,
    write_lines,
)
from eagle3_mla.data.regenerate.line_checksums import FINISHED, AnswersCheck
from eagle3_mla.data.regenerate.reuse import KEYS_CHECKSUM
from eagle3_mla.data.regenerate.stage import ANSWERS
from eagle3_mla.data.stores.features import FEATURES, FeatureStore
from eagle3_mla.data.stores.sample_keys import Keys, joined
from eagle3_mla.data.stores.shard_file import ForeignShard, ShardFile, remove_shard, shard_paths
from eagle3_mla.data.stores.tokens import SPLITS, TokenStore, token_files
from eagle3_mla.errors import Damaged, UserError
from eagle3_mla.manifest import StoredFormat
from eagle3_mla.recipe.schema import RunFolder

_NEXT_LAUNCH = "the recipe's next launch"


def manifest_part(kind: StoredFormat, folder: Path) -> Iterator[Part]:
    def restore() -> str:
        kind.restore(folder)
        return "restored from its copy"

    def write_again() -> None:
        kind.write(folder, kind.read(folder))

    if kind.path(folder).exists() or kind.is_lost(folder):
        yield Part(kind.path(folder), 0, partial(kind.is_verified, folder), restore, write_again)


def store_manifest_part(folder: Path) -> Iterator[Part]:
    """A manifest that none of the shards agrees with is blamed in their place, so that none is deleted."""

    def check() -> bool:
        verified = FEATURES.is_verified(folder)
        if _disowns_its_shards(FeatureStore(folder)):
            raise Damaged(FEATURES.path(folder), "describes other settings than those of all the shards")
        return verified

    def restore() -> str:
        if FEATURES.copy_path(folder).exists():
            FEATURES.restore(folder)
            if not _disowns_its_shards(FeatureStore(folder)):
                return "restored from its copy"
        raise UserError("Restore the manifest that belongs to these shards, or choose another capture.dir.")

    return (replace(part, check=check, repair=restore) for part in manifest_part(FEATURES, folder))


def _disowns_its_shards(store: FeatureStore) -> bool:
    has_foreign = False
    for path in shard_paths(store.folder):
        try:
            ShardFile(path, store.stamps)
        except UserError as error:
            has_foreign |= isinstance(error, ForeignShard)
        else:
            return False
    return has_foreign


def token_parts(run: RunFolder) -> Iterator[Part]:
    folder = run.tokens_dir

    def check() -> bool:
        (store := TokenStore(folder)).verify()
        return store.is_current

    def delete() -> str:
        for path in token_files(folder):
            path.unlink()
        return f"deleted the tokens, which {_NEXT_LAUNCH} prepares again"

    if files := token_files(folder):
        yield Part(folder, size_of(files), check, delete, lambda: TokenStore(folder).upgrade())


def answer_parts(run: RunFolder) -> Iterator[Part]:
    path, folder = run.answers_file, run.answers_file.parent
    try:
        manifest = ANSWERS.read(folder)
    except UserError:  # there are no answers, or the manifest has been reported
        return

    def check() -> bool:
        if damage := (found := AnswersCheck(path, manifest)).damage:
            raise damage
        return found.is_verifiable

    def drop_damaged() -> str:
        AnswersCheck(path, manifest).mend()
        for key in (FINISHED, "finished_bytes"):
            manifest.pop(key, None)
        ANSWERS.write(folder, manifest)
        return f"kept its sound lines; {_NEXT_LAUNCH} answers the other rows again"

    def add_checksums() -> None:
        AnswersCheck(path, manifest).mend()
        if manifest.get("finished_bytes") == size_of([path]):
            ANSWERS.write(folder, manifest | {FINISHED: file_checksum(path)})

    def check_keys() -> bool:
        verify_files(folder, {"row_keys.txt": manifest[KEYS_CHECKSUM]}, "")
        return True

    def drop_keys() -> str:
        (folder / "row_keys.txt").unlink(missing_ok=True)
        del manifest[KEYS_CHECKSUM]
        ANSWERS.write(folder, manifest)
        return "deleted; the keys are worked out again when they are needed"

    yield Part(path, size_of([path]), check, drop_damaged, add_checksums)
    if KEYS_CHECKSUM in manifest:
        yield Part(folder / "row_keys.txt", 0, check_keys, drop_keys)
    if (folder / "earlier.jsonl").exists():
        yield _keyed_answers(folder / "earlier.jsonl")


def _keyed_answers(path: Path) -> Part:
    def check() -> bool:
        damaged, verified = 0, True
        with path.open("rb") as lines:
            for line in (line for line in lines if line.endswith(b"\n") and line.strip()):
                found = sound_line(line)
                damaged, verified = damaged + (not found), verified and not (found and found[3] is None)
        if damaged:
            raise Damaged(path, f"has {damaged:,} line(s) that are not as they were written")
        return verified

    def write_again() -> None:
        write_lines(path, (checked_line(line[1], line[2]) for _, line in whole_lines(path)))

    def drop_damaged() -> str:
        write_again()
        return "kept its sound lines; the other rows are answered again when a run needs them"

    return Part(path, size_of([path]), check, drop_damaged, write_again)


def store_parts(folder: Path) -> Iterator[Part]:
    yield from map(_keyed_answers, shared_files(folder))
    for place in (folder, *windows(folder)):
        try:
            store = FeatureStore(place)
        except UserError:  # there are no features, or the manifest has been reported
            continue
        if place == folder and _disowns_its_shards(store):
            continue
        yield from (_shard(store, path) for path in sorted(shard_paths(place)))
        yield from _selections(store)


def _shard(store: FeatureStore, path: Path) -> Part:
    def check() -> bool:
        (file := ShardFile(path, store.stamps)).verify()
        return file.has_checksums

    def delete() -> str:
        remove_shard(path)
        return _forget(store)

    def add_checksums() -> None:
        write_checksums(path, ShardFile(path, store.stamps).verify())

    return Part(path, size_of([path]), check, delete, add_checksums)


def _forget(store: FeatureStore) -> str:
    store.refresh()
    store.index.file.replace(store.shards)
    return f"taken out of the store; {_NEXT_LAUNCH} captures its samples again"


def _selections(store: FeatureStore) -> Iterator[Part]:
    """The records of the runs' samples, and the shards of those samples that are gone."""

    def fail(damage: Damaged) -> bool:
        raise damage

    def delete(path: Path) -> str:
        path.unlink()
        return f"deleted; {_NEXT_LAUNCH} writes it again"

    for path in store.selections.damaged():
        yield Part(path, 0, partial(fail, Damaged(path, "is not as it was written")), partial(delete, path))
    used: list[Keys] = []
    for selection in store.current_selections():
        with suppress(UserError):
            used += map(selection.keys, SPLITS)
    for damage in store.index.missing(joined(used)):
        yield Part(damage.path, 0, partial(fail, damage), partial(_forget, store))
