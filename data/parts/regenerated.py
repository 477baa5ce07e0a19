"""A part of the rows of a recipe that regenerates. Only that part is answered.

The split is decided on all rows before any has an answer, as `prepare` will decide it. A row keeps its index,
so it gets the answer that the whole run would give it.
"""

import math
from array import array
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from eagle3_mla.console import progress
from eagle3_mla.data.conversations.conversation import BadRow, Conversation
from eagle3_mla.data.conversations.exchanges import exchanges_of_conversation
from eagle3_mla.data.conversations.fingerprints import is_held_out, of_conversation
from eagle3_mla.data.conversations.grouping import Grouper, Numbers
from eagle3_mla.data.parts.nested import Pool
from eagle3_mla.data.prepare.splitting import assign_uses, sums_before
from eagle3_mla.data.prepare.stage import write_store
from eagle3_mla.data.prepare.tokenized_rows import UNDECIDED
from eagle3_mla.data.regenerate.stage import Answers
from eagle3_mla.data.run_inputs import RunInputs
from eagle3_mla.data.sources.finding import SourceFiles, find_files
from eagle3_mla.data.sources.held_out import MIN_HELD_OUT_CONVERSATIONS, Use
from eagle3_mla.data.sources.mixing import Mix
from eagle3_mla.data.sources.records import Record, Side
from eagle3_mla.data.stores.tokens import SPLITS
from eagle3_mla.recipe.data import Source


class RegeneratedPart(Mix):
    """A share of the training rows and of the self prompts, and the first held-out rows.

    It is the mix of those rows, each with the side that it has in the whole.
    """

    def __init__(self, run: RunInputs, share: float) -> None:
        self._run = run
        self._answers = Answers(run)
        mix = self._answers.mix()
        self.left_out = mix.left_out
        self._mix = mix
        self._data = run.recipe.data
        self._sides: dict[int, Side] = {}  # by the index of each chosen row
        self._scales = {split: np.ones(len(run.sources) + 1) for split in SPLITS}
        self._choose_rows(run, share)
        self_prompts = self._data.regenerate.self_prompts
        self._self_prompts = math.ceil(share * self_prompts)
        for scales in self._scales.values() if self_prompts else ():
            scales[-1] = self_prompts / self._self_prompts
        self._is_chosen = np.zeros(len(mix) + self_prompts, bool)
        self._is_chosen[list(self._sides)] = True
        self._is_chosen[len(mix) : len(mix) + self._self_prompts] = True

    @property
    def expected_held_out(self) -> int:
        """The conversations that will be held out, as far as that can be told before any is answered."""
        data = self._data
        self_prompts = round(self._self_prompts * data.held_out)
        if data.held_out and self._self_prompts == data.regenerate.self_prompts:
            self_prompts = max(self_prompts, min(self._self_prompts // 4, MIN_HELD_OUT_CONVERSATIONS))
        return self_prompts + len({side for side in self._sides.values() if side.held_out})

    def answer(self, lender: Answers, overwrite: bool, aux_layers: Sequence[int]) -> Pool:
        """Answer the rows and tokenize them.

        Answers that `lender` has to the same rows are copied. The states at `aux_layers` are recorded.
        """
        recipe = self._run.recipe
        self._answers.write_part(self._is_chosen, lender, overwrite, aux_layers)
        tokens = write_store(self._run, self, recipe, find_files(Source(path=str(recipe.answers_file))))
        return Pool(tokens, recipe.seed, self._scales)

    def __len__(self) -> int:
        return len(self._sides)

    def match_answers(self, answers: SourceFiles) -> Iterator[Record]:
        """Yield the answers to the chosen rows. The file may hold those of a larger part too."""
        for record in self._mix.match_answers(answers):
            if record.asked:
                if side := self._sides.get(record.value()["index"]):
                    yield replace(record, asked=replace(record.asked, side=side))
            elif record.self_prompted and self._is_chosen[record.value()["index"]]:
                yield replace(record, side=self._side_of_self_prompt(record))

    def _side_of_self_prompt(self, record: Record) -> Side | None:
        """Return a side by `data.held_out` alone, unless all self prompts are there.

        Which further ones make up a source's minimum is known only from all of them.
        """
        data = self._data
        if self._self_prompts < data.regenerate.self_prompts:
            with suppress(BadRow):
                if isinstance(content := record.row().content, Conversation):
                    key = of_conversation(content).opening(data.split_turns)
                    return Side(key, is_held_out(key, data.held_out))
        return None

    def _choose_rows(self, run: RunInputs, share: float) -> None:
        grouper = Grouper(self._data.split_turns)
        columns = array("q")
        with progress("Choosing rows", len(self._mix), "rows") as bar:
            for index, record in enumerate(self._mix):
                bar.advance()
                with suppress(BadRow):
                    content = record.row(run.images, store=False).content
                    if isinstance(content, Conversation):
                        fingerprint = of_conversation(content)
                        if side := record.side:
                            fingerprint = replace(fingerprint, given_id=side.conversation)
                        grouper.add(fingerprint, exchanges_of_conversation(content))
                        decided = side.held_out if side else UNDECIDED
                        columns.extend((index, record.source, decided, fingerprint.rank))
        if not columns:
            return
        indices, sources, sides, ranks = np.array(columns).reshape(-1, 4).T
        conversations = grouper.conversations()
        uses = assign_uses(run, sources, sides, conversations)
        of_row = conversations.of_row
        keys = conversations.keys[of_row]
        train = np.flatnonzero(uses == Use.TRAIN)
        held_out: Numbers = np.flatnonzero(uses == Use.HELD_OUT)
        held_out = _in_turns(held_out[np.argsort(ranks[held_out], kind="stable")], of_row, sources)
        # Rows with the same prompts go together, or the run would give all of them the first one's answer.
        is_judged = np.isin(ranks[held_out], ranks[held_out[: run.recipe.train.eval_samples]])
        chosen = _first_conversations(train, sources, keys, share), held_out[is_judged]
        for split, every, some in zip(SPLITS, (train, held_out), chosen, strict=True):
            whole = np.bincount(sources[every], minlength=len(run.sources))
            taken = np.bincount(sources[some], minlength=len(run.sources))
            self._scales[split][:-1] = whole / np.maximum(taken, 1)
            self._sides |= {int(indices[row]): Side(int(keys[row]), split == "held_out") for row in some}


def _first_conversations(rows: Numbers, sources: Numbers, keys: Numbers, share: float) -> Numbers:
    """Return the rows of whole conversations, until each source has `share` of its rows."""
    # The high bits of a key decide its side, so the low ones give the order.
    rows = rows[np.lexsort((keys[rows], keys[rows] % 2**32))]
    is_wanted = sums_before(sources[rows]) < share * np.bincount(sources[rows])[sources[rows]]
    return rows[np.isin(keys[rows], keys[rows[is_wanted]])]


def _in_turns(rows: Numbers, conversations: Numbers, sources: Numbers) -> Numbers:
    """Order rows as the held-out split is ordered: the conversations take turns, and so do the sources."""
    rows = rows[np.argsort(sums_before(conversations[rows]), kind="stable")]
    return rows[np.lexsort((sources[rows], sums_before(sources[rows])))]
