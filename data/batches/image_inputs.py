"""Which token input a head gets at the image positions of each sample."""

from dataclasses import dataclass, replace
from typing import Self, get_args

import numpy as np
from numpy.typing import NDArray

from eagle3_mla.model.heads.config import HeadConfig
from eagle3_mla.model.heads.kinds import kind_of
from eagle3_mla.model.target.config import TargetConfig
from eagle3_mla.recipe.train import ImageInput, ImageInputSetting


def chosen_inputs(head: HeadConfig, setting: ImageInputSetting) -> tuple[ImageInput, ...]:
    """Return the inputs that a setting stands for. A head that reads no token of the prompt has none."""
    served = kind_of(head).served_image_inputs
    if setting == "auto" or not served:
        return served
    return get_args(ImageInput) if setting == "both" else (setting,)


@dataclass(frozen=True)
class ImageInputs:
    """A draw of one of the `choices` for each sample, as one engine would serve all of its images.

    The draw depends only on `seed`, `step` and the sample's first image. So no packing changes it, and
    samples whose shared prefix has an image position agree. Evaluation leaves `seed` and `step` at 0, which
    gives a sample the same input for every checkpoint and run.
    """

    placeholder: int
    choices: tuple[ImageInput, ...]
    seed: int = 0
    step: int = 0

    @classmethod
    def of(cls, target: TargetConfig, head: HeadConfig, setting: ImageInputSetting = "auto") -> Self | None:
        """Return the head's inputs, or None if the target takes no images."""
        return None if target.image_token is None else cls(target.image_token, chosen_inputs(head, setting))

    def at_step(self, seed: int, step: int) -> Self:
        return replace(self, seed=seed, step=step)

    def takes_vectors(self, tokens: NDArray[np.int32]) -> bool:
        """Return whether a sample with images gets their vectors, and not the placeholder."""
        if len(self.choices) < 2:
            return self.choices == ("vectors",)
        first = int(tokens[np.argmax(tokens < 0)])
        drawn = np.random.default_rng([self.seed, self.step, -first]).integers(len(self.choices))
        return self.choices[drawn] == "vectors"
