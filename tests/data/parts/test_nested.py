import numpy as np
import pytest

from eagle3_mla.data.parts.nested import Pool
from eagle3_mla.data.stores.tokens import Sample, TokenStore, write_tokens


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    """Conversations of several samples, of which every fifth is from a second source."""
    folder = tmp_path_factory.mktemp("pool") / "tokens"
    generator = np.random.default_rng(0)
    conversations = generator.integers(200, size=600)
    with write_tokens(folder) as writer:
        writer.source_names = ["chat", "code"]
        for number, length in zip(conversations, generator.integers(4, 30, 600), strict=True):
            sample = Sample(np.full(length, number, np.int32), np.arange(length) > 0)
            writer.add("train", sample, int(number % 5 == 0))
        writer.record_conversations("train", conversations)
        writer.record_names("train", "modes", ["even", "odd"], conversations % 2)
    return Pool.whole(TokenStore(folder), seed=0)


def test_parts_are_nested_whole_conversations_with_the_mix_of_the_whole(pool):
    samples = pool.tokens["train"]
    code = samples.labels * samples.sources
    earlier = set()
    for share in (1 / 8, 1 / 4, 1 / 2, 1):
        part = pool.part(share * samples.labels.sum())
        assert earlier < set(part)
        assert np.isin(samples.conversations, samples.conversations[part]).sum() == len(part)
        assert samples.labels[part].sum() / samples.labels.sum() == pytest.approx(share, abs=0.01)
        assert code[part].sum() / code.sum() == pytest.approx(share, abs=0.03)
        earlier = set(part)
    assert len(earlier) == 600


def test_a_written_part_keeps_each_samples_source_conversation_and_mode(pool, tmp_path):
    part = pool.part(1000)
    written = pool.write(tmp_path / "tokens", {"train": part})
    numbers = [int(sample.tokens[0]) for sample in written["train"]]
    assert (
        numbers
        == pool.tokens["train"].conversations[part].tolist()
        == written["train"].conversations.tolist()
    )
    assert written["train"].sources.tolist() == [number % 5 == 0 for number in numbers]
    assert written.names("train", "modes") == ["odd" if number % 2 else "even" for number in numbers]
