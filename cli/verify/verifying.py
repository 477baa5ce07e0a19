"""What a name stands for, and the verdict on each of its parts."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from eagle3_mla.checksums import Part
from eagle3_mla.cli.pipeline.run_defaults import DEFAULTS
from eagle3_mla.console import human_bytes, progress, say
from eagle3_mla.data.maintenance.store_parts import store_manifest_part, store_parts
from eagle3_mla.data.regenerate.answer_store import keyed_answers_part, shared_files, shared_folder
from eagle3_mla.data.regenerate.answers_check import ANSWERS, answer_parts
from eagle3_mla.data.stores.features import FEATURES
from eagle3_mla.data.stores.locks import lock, require_idle
from eagle3_mla.data.stores.run_samples import store_folder
from eagle3_mla.data.stores.tokens import token_parts
from eagle3_mla.errors import Damaged, UserError
from eagle3_mla.manifest import LaterVersion
from eagle3_mla.model.storage.checksums.head import EXPORT_RECORD, HEAD_FILES
from eagle3_mla.model.storage.checksums.hub import download_parts
from eagle3_mla.output_lock import output_lock
from eagle3_mla.recipe.run_record import find_origin, is_checkpoint
from eagle3_mla.recipe.schema import RunFolder
from eagle3_mla.train.checkpoints.head_part import head_part
from eagle3_mla.train.checkpoints.store import Checkpoints, checkpoint_part


@dataclass(frozen=True)
class FileDamage:
    file: str
    problem: str
    repaired: bool
    outcome: str | None  # what a repair did, or why there was none


@dataclass
class VerifyResult:
    damaged: list[FileDamage] = field(default_factory=list)
    unverified: list[str] = field(default_factory=list)  # with no checksum to compare with
    given_checksums: list[str] = field(default_factory=list)
    verified_bytes: int = 0

    @property
    def sound(self) -> bool:
        """Whether no damage is left."""
        return all(damage.repaired for damage in self.damaged)

    def as_json(self) -> dict[str, Any]:
        return {"format": "eagle3-mla verification", "version": 1, "sound": self.sound, **asdict(self)}


def verify(what: str | Path, *, repair: bool = False, target: bool = True) -> VerifyResult:
    """Verify a run, a store, a head or a download. The arguments are those of `eagle3-mla verify`."""
    path = Path(what).expanduser()
    result = VerifyResult()
    if not path.is_dir():
        if not (parts := list(download_parts(str(what)))):
            raise UserError(f"{what} is not a folder, and nothing of it has been downloaded.")
        _verify(parts, repair, result)
    else:
        _verify_folder(path, repair, target, result)
    _print(result, repair)
    return result


def _verify_folder(path: Path, repair: bool, target: bool, result: VerifyResult) -> None:
    run = RunFolder(path)
    origin = None
    with suppress(UserError):
        origin = find_origin(str(path))
    is_run = any(folder.is_dir() for folder in (run.tokens_dir, run.checkpoints_dir, run.answers_file.parent))
    is_head = not is_run and (
        is_checkpoint(path.resolve()) or any((path / name).exists() for name in HEAD_FILES)
    )
    store = None if is_head else _store_of(path, is_run)
    if not (is_run or is_head or store):
        raise UserError(f"{path} holds no run, no store and no head.")
    with ExitStack() as held:
        owner = path if is_run else None
        if not owner and origin and origin.run and path.resolve().is_relative_to(origin.run.resolve()):
            owner = origin.run
        if repair and owner:
            held.enter_context(output_lock(owner))
        if repair and store:
            held.enter_context(lock(store))
            require_idle(store, "capture", "regeneration")
        # The manifests come first, because a repaired one opens the way to the files that it describes.
        manifests = (
            [*ANSWERS.parts(run.answers_file.parent), *DEFAULTS.parts(run.defaults_dir)] if is_run else []
        )
        manifests += store_manifest_part(store) if store else []
        _verify(manifests, repair, result)
        parts = list(download_parts(origin.target)) if origin and target else []
        if is_run:
            parts += _run_parts(run)
        if is_head:
            parts.append(checkpoint_part(path) if is_checkpoint(path.resolve()) else head_part(path))
        if store:
            parts += [*map(keyed_answers_part, shared_files(store)), *store_parts(store)]
        _verify(parts, repair, result)


def _store_of(path: Path, is_run: bool) -> Path | None:
    folder = RunFolder(path).features_dir if is_run else path
    with suppress(UserError):
        folder = found if (found := store_folder(path)) != path else folder
    is_store = FEATURES.path(folder).exists() or FEATURES.is_lost(folder) or shared_folder(folder).is_dir()
    return folder if is_store else None


def _run_parts(run: RunFolder) -> Iterator[Part]:
    yield from answer_parts(run.answers_file)
    yield from token_parts(run.tokens_dir)
    yield from map(checkpoint_part, Checkpoints(run.checkpoints_dir).all())
    if run.head_dir.is_dir() or EXPORT_RECORD.path(run.checkpoints_dir).exists():
        yield head_part(run.head_dir)
    yield from (head_part(folder) for folder in sorted(run.exports_dir.glob("[!.]*")) if folder.is_dir())


def _verify(parts: Sequence[Part], repair: bool, result: VerifyResult) -> None:
    with progress("Verifying", sum(part.size for part in parts), "bytes") as bar:
        for part in parts:
            try:
                if part.check():
                    result.verified_bytes += part.size
                else:
                    _without_checksums(part, repair, result)
            except LaterVersion:
                raise
            except UserError as error:
                result.damaged.append(_damage(part, error, repair))
            bar.advance(part.size)


def _without_checksums(part: Part, repair: bool, result: VerifyResult) -> None:
    if repair and part.add_checksums:
        try:
            part.add_checksums()
        except UserError as error:
            say(f"{part.path} gets no checksums. {error}")
        else:
            result.given_checksums.append(str(part.path))
            return
    result.unverified.append(str(part.path))


def _damage(part: Part, error: UserError, repair: bool) -> FileDamage:
    file, problem = (
        (error.path, f"{error.path} {error.fault}.")
        if isinstance(error, Damaged)
        else (part.path, str(error))
    )
    if isinstance(error.__cause__, OSError) and not isinstance(error, Damaged):
        return FileDamage(
            str(file), problem, False, "A file that cannot be read may be intact, so it is left."
        )
    if not repair:
        return FileDamage(str(file), problem, False, None)
    if part.repair is None:
        return FileDamage(
            str(file), problem, False, "Nothing here can make it again. Fetch or export it anew."
        )
    try:
        return FileDamage(str(file), problem, True, part.repair())
    except (UserError, OSError) as failure:
        return FileDamage(str(file), problem, False, str(failure))


def _print(result: VerifyResult, repair: bool) -> None:
    for damage in result.damaged:
        say(f"Damaged: {damage.problem}")
        if damage.outcome:
            say(f"  Repaired: {damage.outcome}." if damage.repaired else f"  Not repaired. {damage.outcome}")
    for words, paths in (("Given checksums", result.given_checksums), ("Unverified", result.unverified)):
        if paths:
            more = f" and {len(paths) - 3:,} more" if len(paths) > 3 else ""
            say(f"{words}: {', '.join(paths[:3])}{more}.")
    left = sum(not damage.repaired for damage in result.damaged)
    verdict = f"{left:,} damaged" if left else "no damage is left" if result.damaged else "no damage"
    say(f"Verified {human_bytes(result.verified_bytes)}: {verdict}.")
    if not repair and (left or result.unverified):
        say("--repair rebuilds what can be made again, and adds checksums to files that have none.")
