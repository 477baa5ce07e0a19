"""The prompts that the target writes for itself: how they start, and that none comes twice."""

import random
import re
from collections.abc import Iterable, Sequence

OPENINGS = """
Write a|Write a short story about|Write a poem|Write an email to|Write a Python function|Write a program that
Write a persuasive|Create a|Compose a|Describe|Describe the|Explain|Explain how|Explain why|Compare|List
What is|What are|What would happen if|Why do|Why is|How do I|How does|How can|How many|Which|Who was|Can you
Could you help me|I need|I am|I have|My friend|Imagine you are|You are a|Act as|Suppose|Consider the|Given a
A store sells|There are|Solve|Find the|Calculate|Implement a|Design a|Summarize this:|Rewrite this sentence:
Classify|Identify the|Extract the|Analyze|Discuss the|Suggest|Provide|Tell me about|In the|When|Give me|If a
""".strip().replace("\n", "|").split("|")  # fmt: skip
_UNGUIDED_SHARE = 0.25  # prompts with no opening, which show the model's own languages and subjects


class SelfPrompts:
    """The source of self prompts.

    Left to itself, a small model starts most prompts alike. So most get their first words from a list.
    """

    def __init__(
        self,
        openings: Sequence[str] | None,
        seed: int,
        written: Iterable[str] = (),
        cut_at: int | None = None,
    ) -> None:
        self._openings = openings
        self._seed = seed
        self.cut_at = cut_at
        self._seen = set(map(_words, written))

    def opening(self, index: int, attempt: int) -> str:
        rng = random.Random(f"{self._seed} {index} {attempt}")
        if self._openings is None:
            return "" if rng.random() < _UNGUIDED_SHARE else rng.choice(OPENINGS)
        # A trailing space is cut: it is part of the next token, which the model has to write.
        return rng.choice(self._openings or [""]).rstrip(" ")

    def claim(self, prompt: str) -> bool:
        """Record the prompt, and return whether it is new, letter case and punctuation aside."""
        words = _words(prompt)
        is_new = words not in self._seen
        self._seen.add(words)
        return is_new


def whole_sentences(text: str) -> str:
    """Return `text` up to the end of its last whole sentence.

    A full stop ends none after a digit, where it may number a list, or with no space after it, as in a.txt.
    """
    found = re.match(r""".*(([^\s\d]\.|[?!])["')]?(?=\s)|[。？！؟।])""", text, re.DOTALL)
    return found[0] if found else ""


def _words(prompt: str) -> str:
    return " ".join(re.findall(r"\w+", prompt.casefold())) or prompt
