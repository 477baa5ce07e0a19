"""What a head has trained on is found by its replies, whatever the system prompt was."""

import shutil
from pathlib import Path

import numpy as np

from eagle3_mla.data.conversations.exchanges import is_trained, keys_in, stored_replies
from eagle3_mla.data.lineage import Lineage
from eagle3_mla.data.stores.features import FeatureStore
from eagle3_mla.data.stores.sample_keys import keys_of
from eagle3_mla.data.stores.tokens import Sample, TokenStore, write_tokens
from tests.fixtures.stored_runs import unpack


def replies(*parts):
    """Prompts and replies, in turns."""
    tokens = np.array([token for part in parts for token in part], np.int32)
    return stored_replies(tokens, np.repeat(np.arange(len(parts)) % 2 == 1, list(map(len, parts))))


def test_a_long_reply_is_known_alone_and_a_shorter_one_with_its_question():
    question, long, medium = list(range(20)), range(100, 170), range(200, 210)
    trained = keys_in(replies([1, *question], long, question, medium, question, [7, 8]))
    assert is_trained(replies([2, 3], long), trained)
    assert is_trained(replies([2, *question], medium), trained)
    assert is_trained(replies([1, *question], [5, 5]), trained)  # another answer to the same prompt
    assert not is_trained(replies([2, 3], medium), trained)
    assert not is_trained(replies([2, *question], [7, 8]), trained)
    assert not is_trained(replies([2, *question], medium, [3], range(300, 600)), trained)


def test_a_run_is_asked_through_its_tokens_or_else_its_features(tmp_path, monkeypatch):
    monkeypatch.chdir(unpack(4, tmp_path))
    old = TokenStore(Path("eagle3/tokens"))
    seen, unseen = old["train"][0], old["held_out"][0]
    prompts = [sample.tokens[: sample.mask.argmax()].tobytes() for sample in (seen, unseen)]
    assert Lineage("eagle3/head").trained_on_prompts(prompts).tolist() == [True, False]
    samples = [Sample(np.where(each.mask, 9, each.tokens), each.mask) for each in (seen, unseen)]
    with write_tokens(Path("next/tokens")) as writer:
        for sample in samples:
            writer.add("held_out", sample)
    store = FeatureStore(Path("eagle3/features"))
    store.register_run(Path("next"), TokenStore(Path("next/tokens")))
    assert Lineage("eagle3/head").trained_on(store, keys_of(samples)).tolist() == [True, False]
    shutil.rmtree("eagle3/tokens")
    assert Lineage("eagle3/head").trained_on(store, keys_of(samples)).tolist() == [True, False]
    assert Lineage("eagle3/head").trained_on_prompts(prompts) is None
