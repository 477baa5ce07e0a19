import numpy as np
import pytest

from benchmarks.tiny_targets import tiny_tokenizer
from eagle3_mla.data.prepare.draft_vocabulary import (
    choose_vocabulary,
    count_conversations,
    count_tokens,
    coverage,
    protected_tokens,
)
from eagle3_mla.data.stores.tokens import Sample, TokenStore, write_tokens
from eagle3_mla.errors import UserError


def test_only_supervised_tokens_count_and_the_most_frequent_are_kept(tmp_path):
    with write_tokens(tmp_path / "tokens") as writer:
        writer.add("train", Sample(np.array([1, 1, 1, 9, 5, 9, 2, 5, 9]), np.arange(9) >= 3))
    samples = TokenStore(tmp_path / "tokens")["train"]
    counts = count_tokens(samples, 10)
    assert choose_vocabulary(counts, 2).tolist() == [5, 9]
    assert coverage(counts, np.array([5, 9])) == 5 / 6
    with pytest.raises(UserError, match="token id 9"):
        count_tokens(samples, 9)


def test_unseen_ids_fill_a_large_vocabulary_in_a_fixed_order():
    counts = np.bincount([7, 7, 8], minlength=10)
    assert choose_vocabulary(counts, 5).tolist() == [0, 1, 2, 7, 8]


def test_stop_think_and_tool_tokens_stay_however_rare():
    tokenizer = tiny_tokenizer(special=["<|end|>", "<|user|>", "</think>", "<｜tool▁calls▁begin｜>"])
    protected = protected_tokens(tokenizer, [256])
    counts = np.bincount([3, 3, 4], minlength=260)
    assert choose_vocabulary(counts, 4, protected).tolist() == [3, 256, 258, 259]
    with pytest.raises(UserError, match=r"draft\.vocab_size is 2"):
        choose_vocabulary(counts, 2, protected)


def test_a_protected_token_goes_before_the_most_frequent_one():
    assert choose_vocabulary(np.bincount([3, 3], minlength=10), 1, [9]).tolist() == [9]


def stored(folder, replies, conversations=None):
    with write_tokens(folder) as writer:
        for prompt, reply in replies:
            tokens = np.array([*prompt, *reply])
            writer.add("train", Sample(tokens, np.arange(len(tokens)) >= len(prompt)))
        if conversations is not None:
            writer.record_conversations("train", np.array(conversations))
    return TokenStore(folder)["train"]


@pytest.mark.parametrize("size", [2, 3, 30, 60, 99])
def test_the_vocabulary_is_the_same_with_and_without_the_tokens_of_a_few_conversations(tmp_path, size):
    public = [([1, number], [70, 80]) for number in range(5)]
    private = [([2, number], [10, 90, *[95] * 100]) for number in range(12)]  # four conversations
    without = count_conversations(stored(tmp_path / "a", public, range(5)), 100)
    counts = count_conversations(
        stored(tmp_path / "b", public + private, [*range(5), *[5, 6, 7, 8] * 3]), 100
    )
    assert np.flatnonzero(counts).tolist() == [70, 80]
    assert choose_vocabulary(counts, size).tolist() == choose_vocabulary(without, size).tolist()


def test_an_old_store_counts_the_samples_of_one_conversation_once(tmp_path):
    turns = [([1, 2, 3] * count, [90, 91]) for count in range(1, 7)]  # each prompt continues the first
    with_ids = [([5, 10 + request, 6], range(20, 90)) for request in range(4)]  # one reply, four times
    separate = [([7, number], [95, 96]) for number in range(5)]
    samples = stored(tmp_path / "a", turns + with_ids + separate)
    assert len(set(samples.conversations)) == 1 + 1 + 5
    assert np.flatnonzero(count_conversations(samples, 100)).tolist() == [95, 96]
