import numpy as np

from eagle3_mla.data.stores.prefixes import shared_lengths
from eagle3_mla.data.stores.sample_keys import keys_of
from eagle3_mla.data.stores.tokens import Sample, digest_of
from eagle3_mla.model.vision.image import Image, image_ids, with_placeholders

RED = Image("a" * 64, 28, 28, b"")
BLUE = Image("b" * 64, 28, 28, b"")


def sample_with(image, processor="default"):
    tokens = np.arange(300, dtype=np.int32)
    tokens[150:170] = image_ids(image, processor, 20)
    return Sample(tokens, np.arange(300) >= 250, (image,))


def test_samples_that_differ_only_in_a_picture_share_no_key_no_digest_and_only_the_prefix_before_it():
    red = sample_with(RED)
    for other in (sample_with(BLUE), sample_with(RED, "resized")):
        assert (keys_of([red]) != keys_of([other])).all()
        assert digest_of([red]) != digest_of([other])
        assert shared_lengths([red, sample_with(RED), other]) == [0, 250, 150]


def test_an_engine_has_the_placeholder_at_every_position_of_an_image():
    expected = [*range(150), *[7] * 20, *range(170, 300)]
    assert with_placeholders(sample_with(RED).tokens, 7).tolist() == expected
