"""States that the target computed while it wrote answers, kept until capture moves them into the store.

They are found by their tokens alone. So whatever happens to an answer afterwards, such as a cut or a
template that rewrites it, a sample gets either its own states or none.
"""

import bisect
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor
from xxhash import xxh3_64

from eagle3_mla.atomic import atomic_file
from eagle3_mla.console import warn_here
from eagle3_mla.data.features.sample import Features
from eagle3_mla.data.features.state_file import BrokenFile, StateFile
from eagle3_mla.data.migrations.weight_digests import known_forms
from eagle3_mla.data.stores.feature_identity import FeatureSettings
from eagle3_mla.data.stores.recording_folder import RECORDING
from eagle3_mla.data.stores.tokens import Sample
from eagle3_mla.errors import Damaged, UserError
from eagle3_mla.manifest import fingerprint


def recorded_layers(aux_layers: Sequence[int], layers: int) -> tuple[int, ...]:
    """The aux states, and the final state last."""
    return tuple(sorted({*aux_layers, layers}))


def _refuse_later_version(folder: Path) -> None:
    try:
        RECORDING.read(folder)
    except UserError:
        if RECORDING.path(folder).exists():  # a missing one is no error: a faster rank may have discarded it
            raise


def _stamp(settings: FeatureSettings) -> str:
    """Recordings of version 1 are stamped with an empty `tokens` among the settings."""
    return fingerprint(replace(settings, fp8_aux=False).as_json() | {"tokens": {}})


def _checksum(tokens: Tensor, states: Tensor) -> int:
    digest = xxh3_64(tokens.numpy().tobytes())
    digest.update(states.contiguous().view(torch.uint8).numpy().data)
    return digest.intdigest()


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
            tensors["checksums"] = torch.from_numpy(np.array(list(map(_checksum, tokens, states)), np.uint64))
            with atomic_file(self.folder / f"{uuid.uuid4().hex}.safetensors") as scratch:
                save_file(tensors, scratch, {"settings": _stamp(self.settings)})


class Recording:
    """The sequences that were recorded with these `settings`. Other and damaged files are ignored."""

    def __init__(self, folder: Path, settings: FeatureSettings, hidden_size: int) -> None:
        self._hidden, self._aux_width = hidden_size, len(settings.aux_layers) * hidden_size
        # The tokens, their file, their first row, and their checksum if the file has those.
        self._sequences: list[tuple[bytes, Path, int, list[int]]] = []
        stamps = [
            _stamp(replace(settings, target_weights=form)) for form in known_forms(settings.target_weights)
        ]
        _refuse_later_version(folder)
        for path in folder.glob("*.safetensors"):
            with suppress(BrokenFile, OSError, KeyError, RuntimeError):
                self._index(path, stamps)
        self._sequences.sort()

    def __contains__(self, sample: Sample) -> bool:
        return self._find(sample) is not None

    def is_sound(self, sample: Sample) -> bool:
        """Whether it was recorded, and its states pass their checksum."""
        if not (found := self._find(sample)):
            return False
        tokens, path, first, checksum = found[0]
        ids = torch.frombuffer(bytearray(tokens), dtype=torch.int32)
        with suppress(BrokenFile, OSError, KeyError):
            states = StateFile(path).read("states", slice(first, first + len(ids)))
            if checksum in ([], [_checksum(ids, states)]):
                return True
        warn_here(f"{path} is not as it was written. The target is run for a sample of it.")
        return False

    def __getitem__(self, sample: Sample) -> Features:
        """Nothing reads the states after a sample's last label, so they are zeros."""
        found = self._find(sample)
        assert found
        (_, path, first, _), count = found
        try:
            states = StateFile(path).read("states", slice(first, first + count))
        except (BrokenFile, FileNotFoundError) as error:
            raise Damaged(path, "has changed while it was read", "Run the command again.") from error
        aux = F.pad(states[:, : self._aux_width], (0, 0, 0, len(sample.tokens) - len(states)))
        return Features(sample, aux, states[sample.label_positions, -self._hidden :])

    def _index(self, path: Path, stamps: Sequence[str]) -> None:
        file = StateFile(path)
        if file.notes.get("settings") in stamps:
            first, checksums = 0, file.read("checksums").tolist() if "checksums" in file.shapes else []
            for row, tokens in enumerate(file.read("tokens").split(file.read("lengths").tolist())):
                self._sequences.append((tokens.numpy().tobytes(), path, first, checksums[row : row + 1]))
                first += len(tokens)

    def _find(self, sample: Sample) -> tuple[tuple[bytes, Path, int, list[int]], int] | None:
        """Attention is causal, so any sequence that begins with the sample's tokens has its states."""
        count = int(sample.label_positions.max(initial=0)) + 1
        wanted = sample.tokens[:count].astype(np.int32).tobytes()
        place = bisect.bisect_left(self._sequences, (wanted,))
        for sequence in self._sequences[place : place + 1]:
            if sequence[0].startswith(wanted):
                return sequence, count
        return None
