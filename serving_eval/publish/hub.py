"""Talking to the Hub: whether we may write, and one commit."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, RepositoryNotFoundError
from huggingface_hub.utils import validate_repo_id

from eagle3_mla.console import warn
from eagle3_mla.errors import UserError
from eagle3_mla.model.storage.checksums.hub import matches_hub_hash

_LOG_IN = "Run `hf auth login`, or set HF_TOKEN to a token that can write."
_WEIGHT_SUFFIXES = (".safetensors", ".safetensors.index.json", ".bin", ".gguf")


class HubUnreachable(UserError):
    """The Hub gave no answer that says anything about the token or the repository."""


def check_name(repo: str) -> None:
    try:
        validate_repo_id(repo)
    except HFValidationError as error:
        raise UserError(f"{repo} is not a repository name that the Hub takes: {error}") from error


def check_access(repo: str, private: bool, weight_files: Sequence[str]) -> list[str]:
    """Refuse a push that could not succeed, and return the files in `repo`. This changes nothing."""
    check_name(repo)
    if not get_token():
        raise UserError(f"There is no Hub token to push to {repo} with. {_LOG_IN}")
    api = HfApi()
    owner = repo.partition("/")[0]
    try:
        user = api.whoami()
        info = api.model_info(repo)
    except RepositoryNotFoundError:
        info = None
    except Exception as error:  # the client's network errors have no common class
        if isinstance(error, HfHubHTTPError) and error.response.status_code in (401, 403):
            raise UserError(f"The Hub does not accept the token for {repo}. {_LOG_IN}") from error
        raise HubUnreachable(f"The Hub could not be asked about {repo} ({_reason(error)}).") from error

    token = user.get("auth", {}).get("accessToken", {})
    scopes = (token.get("fineGrained") or {}).get("scoped")
    unscoped = scopes is not None and not any(
        "repo.write" in scope.get("permissions", ()) for scope in scopes
    )
    if token.get("role") == "read" or unscoped:
        raise UserError(f"The Hub token can only read. {_LOG_IN}")
    owners = [user["name"], *(org["name"] for org in user.get("orgs", ()) if org.get("roleInOrg") != "read")]
    # A fine-grained token may write to an organisation that it is not allowed to list.
    if owner.lower() not in map(str.lower, owners) and token.get("role") != "fineGrained":
        raise UserError(f"The Hub token writes to {' and '.join(owners)}, not to {owner}. {_LOG_IN}")
    if info is None:
        return []
    if private and not info.private:
        raise UserError(
            f"{repo} exists and is public. To push to it, pass --public or set hub.private=false."
        )
    if info.private and not private:
        warn(f"{repo} exists and stays private. Change that in its settings on the Hub.")
    present = [sibling.rfilename for sibling in info.siblings or ()]
    if others := [file for file in present if file.endswith(_WEIGHT_SUFFIXES) and file not in weight_files]:
        raise UserError(
            f"{repo} holds other weights ({others[0]}), which engines would load too. Choose another."
        )
    return present


def is_public_data_set(name: str) -> bool:
    """Return whether the Hub shows this data set to a visitor who has no token."""
    try:
        return HfApi().dataset_info(name, token=False, timeout=10).private is False
    except Exception:  # the client's network errors have no common class
        return False


def commit(repo: str, private: bool, files: Mapping[str, Path | bytes], outdated: list[str]) -> str:
    """Upload the files in one commit, so that all arrive or none, and compare them. Returns its address."""
    api = HfApi()
    operations: list[CommitOperationAdd | CommitOperationDelete] = [
        *(CommitOperationAdd(name, content) for name, content in files.items()),
        *map(CommitOperationDelete, outdated),
    ]
    try:
        api.create_repo(repo, private=private, exist_ok=True)
        made = api.create_commit(repo, operations, commit_message="Upload a draft head")
    except Exception as error:
        raise UserError(f"The push to {repo} failed ({_reason(error)}).") from error
    try:
        wrong = [
            name for name, content in files.items() if not matches_hub_hash(content, repo, name, made.oid)
        ]
    except UserError as error:
        raise UserError(
            f"{made.commit_url} was made, but could not be compared with what was sent. {error}"
        ) from error
    if wrong:
        raise UserError(
            f"{' and '.join(wrong)} in {made.commit_url} did not arrive as sent. Do not serve it: push again."
        )
    return made.commit_url


def _reason(error: Exception) -> str:
    """Return a short cause. The whole message is not shown, since it may hold a signed address."""
    if isinstance(error, HfHubHTTPError):
        return " ".join(f"HTTP {error.response.status_code} {error.server_message or ''}".split())
    return str(error).splitlines()[0] if isinstance(error, ValueError) else type(error).__name__
