"""Which of a store's samples each run trains on, and which it holds out."""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file, save
from xxhash import xxh3_64_hexdigest

from eagle3_mla.atomic import atomic_file
from eagle3_mla.data.stores.sample_keys import Keys
from eagle3_mla.data.stores.tokens import SPLITS, Split
from eagle3_mla.errors import Damaged, UserError
from eagle3_mla.manifest import fingerprint
from eagle3_mla.recipe.schema import RunFolder
from eagle3_mla.staleness import Digests

_NAME = re.compile(r"[0-9a-f]{16}\.selection")
_OWNER = ".."  # stands for the run whose `features/` the store is, so that the run can be moved


@dataclass(frozen=True)
class Selection:
    run: Path | None  # None for the run that made the store, where its folder is not known
    digests: Digests  # those of the run's token store
    keys: Callable[[Split], Keys]  # read on demand: a split may have millions


@dataclass(frozen=True)
class _Record:
    path: Path
    serial: int
    selection: Selection


class Selections:
    """A store's selections, with a file for each token store that a run has had.

    A writer holds the store's lock.
    `unrecorded` is a selection that has no file yet. It counts as the oldest.
    """

    def __init__(self, store: Path, unrecorded: Selection | None = None) -> None:
        self._unrecorded = [unrecorded] if unrecorded else []
        self._store = store.resolve()
        self._folder = store / "selections"

    @property
    def owner(self) -> Path | None:
        """The run in whose folder the store would be the default one."""
        run = self._store.parent
        return run if RunFolder(run).features_dir == self._store else None

    def all(self) -> list[Selection]:
        """Return all selections, oldest first."""
        return [*self._unrecorded, *(record.selection for record in self._records())]

    def latest(self) -> dict[Path, Selection]:
        return {selection.run: selection for selection in self.all() if selection.run}

    def add(self, run: Path, digests: Digests, keys: Mapping[Split, Keys]) -> None:
        latest = self.latest().get(run.resolve())
        if latest and latest.digests == digests:
            with suppress(UserError):  # a damaged one is written again
                _ = list(map(latest.keys, SPLITS))
                return
        name = _OWNER if run.resolve() == self.owner else str(run.resolve())
        self._write(name, max((record.serial for record in self._records()), default=0) + 1, digests, keys)

    def add_oldest(self, selection: Selection) -> None:
        """Record the samples of the run that made the store, whose folder is not known."""
        self._write(None, 0, selection.digests, {split: selection.keys(split) for split in SPLITS})

    def _write(self, name: str | None, serial: int, digests: Digests, keys: Mapping[Split, Keys]) -> None:
        notes = {
            "run": name,
            "serial": serial,
            "digests": dict(digests),
            "checksums": {split: xxh3_64_hexdigest(keys[split].tobytes()) for split in SPLITS},
        }
        with atomic_file(self._folder / f"{fingerprint([name, notes['digests']])}.selection") as scratch:
            scratch.write_bytes(save({split: keys[split] for split in SPLITS}, {"notes": json.dumps(notes)}))

    def remove(self, predicate: Callable[[Selection], bool]) -> None:
        for record in self._records():
            if predicate(record.selection):
                record.path.unlink()

    def damaged(self) -> list[Path]:
        valid = set()
        for record in self._records():
            with suppress(UserError):
                _ = list(map(record.selection.keys, SPLITS))
                valid.add(record.path)
        return sorted(
            path for path in self._folder.glob("*") if _NAME.fullmatch(path.name) and path not in valid
        )

    def _records(self) -> list[_Record]:
        records = []
        for path in self._folder.glob("*.selection"):
            with suppress(SafetensorError, OSError, ValueError, LookupError):  # its run writes it again
                if _NAME.fullmatch(path.name):
                    notes = json.loads((safe_open(path, "np").metadata() or {})["notes"])
                    if path.stem != fingerprint([notes["run"], notes["digests"]]):
                        continue  # its name is the checksum of those two
                    run = self.owner if notes["run"] == _OWNER else notes["run"] and Path(notes["run"])
                    selection = Selection(run, notes["digests"], partial(_keys, path, notes["checksums"]))
                    records.append(_Record(path, notes["serial"], selection))
        return sorted(records, key=lambda record: record.serial)


def _keys(path: Path, checksums: Mapping[str, str], split: Split) -> Keys:
    with suppress(SafetensorError, OSError, KeyError):
        keys = load_file(path)[split]
        if xxh3_64_hexdigest(keys.tobytes()) == checksums[split]:
            return keys
    raise Damaged(path, "is damaged", "`eagle3-mla capture` on its run writes it again.")
