"""States that the target computed while it wrote answers, kept until capture moves them into the store.

They are found by their tokens alone. So whatever happens to an answer afterwards, such as a cut or a
template that rewrites it, a sample gets either its own states or none.
"""

import bisect
import shutil
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from eagle3_mla.atomic import atomic_file
from eagle3_mla.data.stores.feature_identity import FeatureSettings
from eagle3_mla.data.stores.features import Features
from eagle3_mla.data.stores.tokens import Sample
from eagle3_mla.errors import UserError
from eagle3_mla.manifest import StoredFormat, fingerprint

RECORDING = StoredFormat("eagle3-mla recorded states", 1)


def recorded_layers(aux_layers: Sequence[int], layers: int) -> tuple[int, ...]:
    """The aux states, and the final state last."""
    return tuple(sorted({*aux_layers, layers}))


def discard_recording(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)


def _refuse_later_version(folder: Path) -> None:
    try:
        RECORDING.read(folder)
    except UserError:
        if RECORDING.path(folder).exists():  # a missing one is no error: a faster rank may have discarded it
            raise


def _stamp(settings: FeatureSettings) -> str:
    """Recordings of version 1 are stamped with an empty `tokens` among the settings."""
    return fingerprint(replace(settings, fp8_aux=False).as_json() | {"tokens": {}})


class Recorder:
    """Writes a file every `file_tokens` tokens. States that a kill loses are captured later as usual."""

    def __init__(self, folder: Path, settings: FeatureSettings, file_tokens: int) -> None:
        self.folder, self.settings, self._file_tokens = folder, settings, file_tokens
        self._open: dict[int, tuple[Tensor, Tensor]] = {}  # the latest turn of each unfinished conversation
        self._tokens: list[Tensor] = []
        self._states: list[Tensor] = []
        _refuse_later_version(folder)
        RECORDING.write(folder, {})

    def add(self, conversation: int, tokens: Sequence[int], states: Tensor) -> None:
        """Record a turn. `states` holds the `recorded_layers` of the first `len(states)` tokens.

        If the conversation's previous turn is a prefix of this one, only this one is kept.
        """
        sequence = torch.tensor(tokens[: len(states)], dtype=torch.int32)
        if (before := self._open.get(conversation)) and not before[0].equal(sequence[: len(before[0])]):
            self.finish(conversation)
        self._open[conversation] = sequence, states

    def finish(self, conversation: int) -> None:
        if conversation in self._open:
            tokens, states = self._open.pop(conversation)
            self._tokens.append(tokens)
            self._states.append(states)
        if sum(map(len, self._tokens)) >= self._file_tokens:
            self.flush()

    def flush(self) -> None:
        tokens, states, self._tokens, self._states = self._tokens, self._states, [], []
        if tokens:
            lengths = torch.tensor([len(sequence) for sequence in tokens])
            tensors = {"lengths": lengths, "tokens": torch.cat(tokens), "states": torch.cat(states)}
            with atomic_file(self.folder / f"{uuid.uuid4().hex}.safetensors") as scratch:
                save_file(tensors, scratch, {"settings": _stamp(self.settings)})


class Recording:
    """The sequences that were recorded with these `settings`. Other and damaged files are ignored."""

    def __init__(self, folder: Path, settings: FeatureSettings, hidden_size: int) -> None:
        self._hidden, self._aux_width = hidden_size, len(settings.aux_layers) * hidden_size
        self._sequences: list[tuple[bytes, Path, int]] = []  # the tokens, their file, and their first row
        _refuse_later_version(folder)
        for path in folder.glob("*.safetensors"):
            with suppress(SafetensorError, OSError):
                self._index(path, _stamp(settings))
        self._sequences.sort()

    def __contains__(self, sample: Sample) -> bool:
        return self._find(sample) is not None

    def __getitem__(self, sample: Sample) -> Features:
        """Nothing reads the states after a sample's last label, so they are zeros."""
        found = self._find(sample)
        assert found
        path, rows = found
        states = safe_open(path, "pt").get_slice("states")[rows]
        aux = F.pad(states[:, : self._aux_width], (0, 0, 0, len(sample.tokens) - len(states)))
        return Features(sample, aux, states[sample.label_positions, -self._hidden :])

    def _index(self, path: Path, stamp: str) -> None:
        file = safe_open(path, "pt")
        if (file.metadata() or {}).get("settings") == stamp:
            first = 0
            for tokens in file.get_tensor("tokens").split(file.get_tensor("lengths").tolist()):
                self._sequences.append((tokens.numpy().tobytes(), path, first))
                first += len(tokens)

    def _find(self, sample: Sample) -> tuple[Path, slice] | None:
        """Attention is causal, so any sequence that begins with the sample's tokens has its states."""
        count = int(sample.label_positions.max(initial=0)) + 1
        wanted = sample.tokens[:count].astype(np.int32).tobytes()
        place = bisect.bisect_left(self._sequences, (wanted,))
        for tokens, path, first in self._sequences[place : place + 1]:
            if tokens.startswith(wanted):
                return path, slice(first, first + count)
        return None
