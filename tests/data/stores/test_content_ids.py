import numpy as np

from eagle3_mla.data.stores.prefixes import shared_lengths
from eagle3_mla.data.stores.sample_keys import keys_of
from eagle3_mla.data.stores.tokens import Sample, digest_of


class WithOtherContent(Sample):
    """The same tokens, of which one stands for something else."""

    @property
    def content_ids(self):
        return np.where(np.arange(len(self.tokens)) == 150, -7, self.tokens).astype(np.int32)


def test_equal_tokens_with_other_content_share_no_key_no_digest_and_only_the_prefix_before_it():
    columns = np.arange(300, dtype=np.int32), np.arange(300) >= 250
    text, other = Sample(*columns), WithOtherContent(*columns)
    assert (keys_of([text]) != keys_of([other])).all()
    assert digest_of([text]) != digest_of([other])
    assert shared_lengths([text, text, other]) == [0, 250, 150]
