"""Which commit of a target on the Hub a run uses. `ORG/NAME@REVISION` names a model at one revision.

Publishers edit chat templates and tokenizer code after a release. So a run records the commit that it met
first, and keeps to it.
"""

from pathlib import Path

from eagle3_mla.errors import UserError
from eagle3_mla.manifest import StoredFormat

COMMITS = StoredFormat("eagle3-mla target commits", 1, checked=True)


def split_revision(source: str) -> tuple[str, str | None]:
    """Return the model and its revision. A folder has none, whatever its name."""
    name, at, revision = source.partition("@")
    return (name, revision) if at and revision and not Path(source).expanduser().exists() else (source, None)


def with_revision(name: str, revision: str | None) -> str:
    return f"{name}@{revision}" if revision else name


def recorded_commits(folder: Path) -> dict[str, str]:
    """Return the commit that each name, with the revision that was asked for, stood for at its first use."""
    commits = COMMITS.read(folder).get("commits") if COMMITS.path(folder).exists() else {}
    if not (isinstance(commits, dict) and all(isinstance(commit, str) for commit in commits.values())):
        raise UserError(f"{COMMITS.path(folder)} is damaged. Delete it, and set target.revision.")
    return commits


def at_recorded_commit(asked: str, folder: Path) -> str:
    """Return the model at the commit that `folder` has recorded for it, or else as it was asked for."""
    name, revision = split_revision(asked)
    return with_revision(name, recorded_commits(folder).get(asked, revision))


def record_commit(folder: Path, asked: str, commit: str) -> None:
    COMMITS.write(folder, {"commits": recorded_commits(folder) | {asked: commit}})
