"""Features that stay in host memory, as a back end gave them."""

from collections.abc import Sequence

import numpy as np

from eagle3_mla.data.features.fp8 import quantize_into
from eagle3_mla.data.features.sample import Features
from eagle3_mla.data.features.states import IMAGE_VECTORS, Destinations, by_holder
from eagle3_mla.model.storage.safetensors_file import bytes_of
from eagle3_mla.model.vision.image import image_positions


class HostFeatures:
    """The features of the samples `indices`. The rows that one lacks are those of the sample before it."""

    def __init__(self, indices: Sequence[int], features: Sequence[Features]) -> None:
        self._features = features
        self._rows = {index: row for row, index in enumerate(indices)}
        self._shared = np.array([item.first_row for item in features], np.int64)
        self._shared_images = np.array(
            [image_positions(item.sample.tokens[: item.first_row]) for item in features], np.int64
        )

    def __contains__(self, index: int) -> bool:
        return index in self._rows

    def read_into(self, index: int, destinations: Destinations) -> None:
        """Copy states in the form that a store would give, so that every mode learns the same."""
        row = self._rows[index]
        length = len(self._features[row].sample.tokens)
        for holder, places in by_holder(destinations, self._shared, row, length, self._shared_images):
            item = self._features[holder]
            plain = {"aux": item.aux, "final": item.final}
            if places.get(IMAGE_VECTORS):
                assert item.image_vectors is not None
                plain[IMAGE_VECTORS] = item.image_vectors
            if "aux_scales" in places:
                aux = plain.pop("aux")
                for (first, values), (_, scales) in zip(places["aux"], places["aux_scales"], strict=True):
                    quantize_into(aux[first : first + len(values)], values, scales)
            for name, states in plain.items():
                for first, tensor in places.get(name, ()):
                    # NumPy copies in this thread alone, where PyTorch would start a team of its own.
                    bytes_of(tensor)[:] = bytes_of(states[first : first + len(tensor)].contiguous())
