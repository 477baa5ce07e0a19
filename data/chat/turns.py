"""A conversation's samples and their loss mask.

Each reply follows exactly the prompt that a server would build for it. The mask is true on the reply's
tokens, up to and including its stop token. It is false on the prompt, and on any start of the reply that the
client wrote. `replies.py` gives the text of each reply.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from eagle3_mla.data.chat import notes
from eagle3_mla.data.chat.replies import QUESTION, ReplyWriter
from eagle3_mla.data.chat.template import Tools
from eagle3_mla.data.conversations.conversation import BadRow, Message

MIN_RUN_TURNS = 3  # fewer turns than this are as quickly rendered one by one


@dataclass
class PartialSample:
    """The tokens and the loss mask of a sample that is still being extended."""

    tokens: list[int] = field(default_factory=list)
    mask: list[bool] = field(default_factory=list)

    def add(self, tokens: Sequence[int], supervised: bool) -> None:
        self.tokens += tokens
        self.mask += [supervised] * len(tokens)


@dataclass(frozen=True)
class _Turn:
    """What one more turn adds to a sample."""

    prompt_text: str  # only its end is used: in a guessed turn the earlier history is missing
    gap: list[int]  # the unsupervised tokens between the reply before and this one
    reply: list[int]


class TurnMerger:
    """The builder of one conversation's samples.

    Turns share a sample while each is an exact prefix of the next.
    """

    def __init__(
        self, writer: ReplyWriter, messages: Sequence[Message], tools: Tools, max_length: int
    ) -> None:
        self._writer = writer
        self._template = writer.template
        self._tools = tools
        self._messages = self._template.history(messages)
        self._max_length = max_length
        self._history = list(map(writer.as_history, self._messages))
        self._guesses: dict[int, _Turn | None] = {}
        self.notes = Counter[str]()
        # A turn is a supervised reply. This holds each one's index among the messages.
        self._turns = [index for index in range(len(messages)) if self._is_supervised(index)]

    def samples(self, max_samples: int) -> list[PartialSample]:
        """Return the samples. The last reply of a sample may run past `max_length`."""
        if not self._turns:
            raise BadRow("no reply", "nothing from the assistant follows a user's message")
        samples: list[PartialSample] = []
        turn = 0
        taken = 0  # the turns that were not left out for their length
        while turn < len(self._turns):
            text, prompt = self._prompt(turn)
            if len(prompt) >= self._max_length:
                turn = self._next_after_user(turn)
                continue
            merges = bool(samples) and prompt[: len(samples[-1].tokens)] == samples[-1].tokens
            if not merges:
                if len(samples) == max_samples:
                    self.notes[notes.OVER_SAMPLE_LIMIT] += len(self._turns) - turn
                    taken += len(self._turns) - turn
                    break
                samples.append(PartialSample())
            sample = samples[-1]
            self._add(sample, turn, _Turn(text, prompt[len(sample.tokens) :], self._reply(turn, text)))
            count = 1 + (self._add_many_turns(sample, turn + 1) if merges else 0)
            turn += count
            taken += count
        self.notes[notes.PAST_MAX_LENGTH] += len(self._turns) - taken
        return samples

    def _is_supervised(self, index: int) -> bool:
        message = self._messages[index]
        if message.role != "assistant" or message.context_only:
            return False
        speakers = (self._messages[i].role for i in range(index - 1, -1, -1))
        if next((role for role in speakers if role != "system"), None) not in ("user", "tool"):
            self.notes[notes.UNPROMPTED] += 1
            return False
        reasons = self._writer.thinks and message.reasoning
        if not (message.content.strip() or reasons or message.tool_calls or message.generated):
            self.notes[notes.EMPTY] += 1
            return False
        return True

    def _next_after_user(self, turn: int) -> int:
        """Return the next turn to try after one whose prompt is too long, or the end.

        Prompts only grow, except that a user's message may make the template erase the reasoning in the
        tool calls before it. So only a turn that follows a user's message can fit again.
        """
        after_user = (
            later
            for later in range(turn, len(self._turns))
            if self._messages[self._turns[later] - 1].role == "user"
        )
        following = next(after_user, turn)
        return following if following > turn else len(self._turns)

    def _prompt(self, turn: int) -> tuple[str, list[int]]:
        return self._template.prompt(self._history[: self._turns[turn]], self._tools, self._max_length)

    def _reply(self, turn: int, prompt: str) -> list[int]:
        reply = self._messages[self._turns[turn]]
        if reply.generated:
            return list(reply.generated.ids)
        return self._writer.ids(reply, prompt, self._max_length)

    def _add(self, sample: PartialSample, turn: int, added: _Turn) -> None:
        reply = self._messages[self._turns[turn]]
        given = self._writer.prefilled_tokens(reply, added.reply, added.prompt_text, self._max_length)
        sample.add(added.gap + added.reply[:given], supervised=False)
        sample.add(added.reply[given:], supervised=True)
        self.notes[notes.CUT_OFF] += reply.cut_off
        if reply.generated or reply.prefilled:
            return
        if (reply.reasoning or "").strip() and not self._writer.thinks:
            self.notes[notes.THINKING_OFF if self._writer.knows_thinking else notes.NO_THINKING] += 1
        elif not reply.reasoning and not reply.cut_off and self._writer.must_think(added.prompt_text):
            self.notes[notes.NO_REASONING] += 1

    def _add_many_turns(self, sample: PartialSample, first: int) -> int:
        """Add many turns while rendering the whole conversation only once, and return how many.

        Rendering every prompt takes time quadratic in the turns. So the text between two replies is guessed
        from those messages alone, and a run of guesses is kept if it adds up to its last turn's real prompt.
        """
        if len(self._turns) - first < MIN_RUN_TURNS:
            return 0
        run: list[_Turn] = []
        length = len(sample.tokens)
        for turn in range(first, len(self._turns)):
            if turn not in self._guesses:
                self._guesses[turn] = self._guess(turn)
            added = self._guesses[turn]
            if added is None or length + len(added.gap) >= self._max_length:
                break
            run.append(added)
            length += len(added.gap) + len(added.reply)
        while len(run) >= MIN_RUN_TURNS:
            earlier = [token for added in run[:-1] for token in (*added.gap, *added.reply)]
            if sample.tokens + earlier + run[-1].gap == self._prompt(first + len(run) - 1)[1]:
                for turn, added in enumerate(run, first):
                    self._add(sample, turn, added)
                return len(run)
            del run[len(run) // 2 :]
        return 0

    def _guess(self, turn: int) -> _Turn | None:
        """Return what this turn adds, from rendering only the previous reply and the messages after it."""
        previous, *between = self._history[self._turns[turn - 1] : self._turns[turn]]
        start = self._writer.first_prompt
        start += self._writer.write(replace(previous, generated=None), start)
        try:
            text = self._template.render([QUESTION, previous, *between])
            if not text.startswith(start):
                return None
            gap = self._template.encode_continuation(text[len(start) :], self._max_length)
            gap = self._template.with_images(text, gap, between, self._max_length)
        except BadRow:
            return None
        return _Turn(text, gap, self._reply(turn, text))
