"""How processes share the shards of a store: a file lock each, which a process that dies lets go of."""

import math
from collections.abc import Generator, Sequence
from contextlib import ExitStack
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from eagle3_mla.data.stores.features import FeatureStore, Shard
from eagle3_mla.errors import UserError

_MOST_CLAIMS = 256  # each is an open file


def lock(folder: Path, name: str) -> BaseFileLock:
    try:
        (folder / ".locks").mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot write in {folder}: {error.strerror}. Choose another place.") from error
    return FileLock(folder / ".locks" / f"{name}.lock")


def claims(
    store: FeatureStore, shards: Sequence[Shard], tokens_per_call: int, ranks: int
) -> Generator[list[Shard], None, None]:
    """Yield groups of missing shards. This process holds a group's locks until it asks for the next.

    The generator ends only when every shard exists, whichever process wrote it.
    """
    share = sum(shard.tokens for shard in shards) / ranks
    # Cut this rank's share into groups of equal size, as few as the back end's limit allows.
    goal = share / math.ceil(share / tokens_per_call) if tokens_per_call and share else 0
    waiting = list(shards)
    while waiting:
        with ExitStack() as held:
            group = _claim(store, waiting, goal, tokens_per_call, held)
            if group:
                yield group
        if waiting and not group:
            with lock(store.folder, waiting[0].file):  # wait until its owner finishes or dies
                pass


def _claim(store: FeatureStore, waiting: list[Shard], goal: float, most: int, held: ExitStack) -> list[Shard]:
    """Lock about `goal` tokens of shards. Those, and any found finished, are removed from `waiting`."""
    group: list[Shard] = []
    tokens = 0
    for shard in list(waiting):
        if group and (tokens >= goal or tokens + shard.tokens > most or len(group) == _MOST_CLAIMS):
            break
        claim = lock(store.folder, shard.file)
        try:
            claim.acquire(blocking=False)
        except Timeout:
            continue
        waiting.remove(shard)
        if store.skipped(shard) is not None:
            claim.release()
            continue
        held.callback(claim.release)
        store.remove_leftovers(shard)
        group.append(shard)
        tokens += shard.tokens
    return group
