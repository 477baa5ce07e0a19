"""The acceptance lengths of the pilot's heads, and of the head that they started from."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from eagle3_mla.cli.pilot.parts import require_conversations
from eagle3_mla.cli.pilot.training import TrainedParts
from eagle3_mla.data.conversations.grouping import Numbers
from eagle3_mla.data.lineage import Lineage
from eagle3_mla.data.prepare.temperature import highest_temperature
from eagle3_mla.data.sources.names import SELF_PROMPTS
from eagle3_mla.data.stores.tokens import Split, TokenStore
from eagle3_mla.errors import UserError
from eagle3_mla.manifest import fingerprint, read_json, write_json
from eagle3_mla.model.decoding.sampling import Sampling
from eagle3_mla.model.devices import default_device, training_dtype
from eagle3_mla.model.draft_methods import method_of
from eagle3_mla.model.head_files.folder import starting_checksum
from eagle3_mla.serving_eval.evaluate.from_features import describe_foreign, evaluate_text
from eagle3_mla.serving_eval.evaluate.stored_text import StoredText
from eagle3_mla.serving_eval.forecast.lengths import Floats, Lengths, SourceCounts
from eagle3_mla.train.checkpoints.store import Checkpoints
from eagle3_mla.train.first_weights.head import starting_head


@dataclass(frozen=True)
class _Head:
    name: str
    identity: object  # changes whenever the weights do
    folder: Path  # where its counts are kept


class Measurement:
    """The heads' `lengths` on the held-out samples: the starting head's first, if there is one."""

    def __init__(self, trained: TrainedParts) -> None:
        self._trained = trained
        self._recipe = trained.runs[0]
        self._tokens = trained.parts.captured
        self._features = trained.store.view(
            trained.store.selection_of(trained.pilot.recipe.run_dir, self._tokens)
        )
        self.start = starting_head(self._recipe.draft)
        self.depth = method_of(trained.head).trained_steps(self._recipe.train)
        self.temperature = self._recipe.serving.temperature or 0.0
        self.conversations = 0
        self.notes: list[str] = []
        self._is_estimate = False
        self._heads = self._list_heads()
        self.lengths = Lengths.of(self._count_sources())
        if self._is_estimate:
            self.notes.append(
                "The lengths are estimates from stored text, which are exact only for greedy decoding of the "
                "target's own greedy answers."
            )

    def _list_heads(self) -> list[_Head]:
        pilot = self._trained.pilot
        heads = []
        if self.start:
            heads.append(_Head(self.start, starting_checksum(self.start, pilot.target), pilot.recipe.run_dir))
        for run in self._trained.runs:
            checkpoints = Checkpoints(run.checkpoints_dir)
            last = checkpoints.all()[-1]
            heads.append(_Head(str(last), checkpoints.progress(last).run_id, run.run_dir))
        return heads

    def _count_sources(self) -> list[SourceCounts]:
        pool = self._trained.parts.pool
        samples = self._tokens["held_out"]
        indices = self._unseen("held_out", np.arange(len(samples)))
        if left_out := len(samples) - len(indices):
            self.notes.append(f"{left_out:,} held-out samples are left out: {self.start} trained on them.")
        require_conversations(len(np.unique(samples.conversations[indices])), self._recipe)
        counts = np.array([self._counts(head, "held_out", indices) for head in self._heads])
        sources = []
        for source, name in enumerate(self._tokens.source_names):
            scale = pool.scales["held_out"][source]
            is_own = (samples.sources[indices] == source) & counts[0, :, 1].astype(bool)
            if not is_own.any():
                if source in self._tokens["train"].sources and not self._recipe.data.eval_path:
                    self.notes.append(f"No held-out sample of {name} was measured, so the lengths ignore it.")
                continue
            numbers = samples.conversations[indices[is_own]]
            by_conversation = np.einsum(
                "hsk,sc->hck", counts[:, is_own], numbers[:, None] == np.unique(numbers)
            )
            weight = scale * (pool.tokens["held_out"].sources == source).sum() / is_own.sum()
            further = self._further(source) if name == SELF_PROMPTS and scale > 1 else None
            sources.append(SourceCounts(by_conversation, weight, further, len(self._heads) - 2))
            self.conversations += by_conversation.shape[1]
        require_conversations(self.conversations, self._recipe)
        return sources

    def _further(self, source: int) -> Floats | None:
        """Return the counts of the last head but one, on self prompts that only the last has trained on.

        A self prompt's side is known only once it is written, so a pilot has few of the held-out ones.
        """
        smaller, largest = self._trained.parts.train[-2:]
        is_new = ~np.isin(largest, smaller) & (self._tokens["train"].sources == source)
        indices = self._unseen("train", np.flatnonzero(is_new)[: self._recipe.train.eval_samples])
        if not len(indices):
            return None
        self.notes.append(
            f"Few self prompts are held out, so {len(indices):,} more, which the second largest part lacks, "
            "correct the level of the curve."
        )
        return self._counts(self._heads[-2], "train", indices)

    def _unseen(self, split: Split, indices: Numbers) -> Numbers:
        """Return the samples that the starting head is not known to have trained on."""
        keys = self._features[split].keys[indices]
        seen = Lineage(self.start).trained_on(self._trained.store, keys) if self.start else None
        return indices if seen is None else indices[~seen]

    def _counts(self, head: _Head, split: Split, indices: Numbers) -> Floats:
        """Return the tokens gained and the rounds [samples, 2]. They are kept for the next launch."""
        path = head.folder / f"{split}_counts.json"
        features = self._trained.store.stamps[0]
        key = fingerprint(
            [
                head.identity,
                features,
                self._tokens[split].digest,
                indices.tolist(),
                self.depth,
                self.temperature,
            ]
        )
        stored = {}
        with suppress(UserError):
            stored = read_json(path)
        if stored.get("key") != key:
            stored = {"key": key, **self._evaluate(head.name, split, indices.tolist())}
            write_json(path, stored)
        self._is_estimate |= stored["is_estimate"]
        if split == "held_out" and stored.get("foreign") not in (None, *self.notes):
            self.notes.append(stored["foreign"])
        return np.array(stored["counts"], float)

    def _evaluate(self, head: str, split: Split, indices: Sequence[int]) -> dict[str, object]:
        sources = [self._tokens.source_names[number] for number in self._tokens[split].sources]
        recipe = self._trained.pilot.recipe
        written_at = highest_temperature(TokenStore(recipe.tokens_dir), recipe.model_dump())
        text = StoredText(
            "the pilot", {head: self._features}, split, indices, sources, None, {}, [], {}, None, written_at
        )
        device = default_device()
        dtype = training_dtype(self._recipe.train.dtype, device)
        target = self._trained.pilot.target
        report = evaluate_text(target, text, self.depth, device, dtype, Sampling(self.temperature))
        counts = {index: np.zeros(2) for index in indices}
        for part in report.heads[0].by_question:
            counts[part.question] += (part.acceptance.tokens, part.acceptance.rounds)
        return {
            "counts": [each.tolist() for each in counts.values()],
            "is_estimate": report.estimate,
            "foreign": describe_foreign(text, report.foreign_sources) if report.foreign_sources else None,
        }
