"""What a target makes of an image before its tower: the ids in the prompt, and the pixels.

It needs no torch, and reads none of the target's files until it is given an image.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from eagle3_mla.errors import UserError, did_you_mean
from eagle3_mla.manifest import fingerprint
from eagle3_mla.model.storage.config_json import image_token
from eagle3_mla.model.storage.model_files import ModelFiles, reading_config
from eagle3_mla.model.vision.decoding import decode, verified_bytes
from eagle3_mla.model.vision.image import Image, image_ids, with_placeholders

if TYPE_CHECKING:
    from PIL.Image import Image as Picture

# What stands for an image in a prompt, in order: texts, and the lengths of the runs of vectors between them.
Layout = list[str | int]


class ImageProcessor(ABC):
    """One target's processor. Without a `tokenizer` it gives pixels and counts, and no token ids."""

    name: ClassVar[str]  # part of every image's ids, and so a stored format
    option_names: ClassVar[tuple[str, ...]] = ()  # those that vLLM passes on to this processor
    marker_is_placeholder: ClassVar[bool] = True
    vllm_expands: ClassVar[bool] = True  # otherwise vLLM expects a prompt with all its placeholders

    def __init__(
        self, files: ModelFiles, config: Mapping[str, Any], options: Mapping[str, Any], tokenizer: Any = None
    ) -> None:
        self.files = files
        self.config = config
        self.options = dict(options)
        self._tokenizer = tokenizer
        self._encoded: dict[str, list[int]] = {}
        for option in options:
            if option not in self.option_names:
                known = ", ".join(self.option_names) or "none: vLLM uses the target's own settings"
                raise UserError(
                    f"target.image_options.{option} is no option for the images of {files.name}."
                    f"{did_you_mean(option, self.option_names)} They take {known}."
                )
        if options:
            _ = self.settings

    @property
    @abstractmethod
    def marker_text(self) -> str:
        """What the chat template writes for one image, and `tokens` replaces."""

    @abstractmethod
    def read_settings(self) -> dict[str, Any]:
        """Return all that decides an image's pixels and layout, with the options applied."""

    @abstractmethod
    def layout(self, width: int, height: int) -> Layout: ...

    @abstractmethod
    def normalized(self, picture: "Picture") -> NDArray[np.float32]:
        """Return the picture as the tower takes it: [tiles, 3, height, width]."""

    @cached_property
    def settings(self) -> dict[str, Any]:
        with reading_config(f"image processor of {self.files.name}"):
            return self.read_settings()

    @cached_property
    def digest(self) -> str:
        return fingerprint([self.name, self.settings])

    @cached_property
    def placeholder(self) -> int:
        """The id that an engine has at the positions of an image's vectors."""
        token = image_token(self.config)
        assert token is not None
        return token

    @cached_property
    def marker(self) -> list[int]:
        """The ids of `marker_text`."""
        marker = self._ids(self.marker_text)
        if self.marker_is_placeholder and marker != [self.placeholder]:
            raise UserError(
                f"The tokenizer of {self.files.name} does not fit its config: {self.marker_text} has the ids "
                f"{marker}, and the config gives an image's positions the id {self.placeholder}."
            )
        return marker

    def vector_count(self, image: Image) -> int:
        return sum(part for part in self.layout(image.width, image.height) if isinstance(part, int))

    @property
    def most_vectors(self) -> int:
        """The vectors of a huge square. Padding gives another shape a few percent more."""
        return self.vector_count(Image("", 1 << 14, 1 << 14, b""))

    def pixels(self, image: Image) -> NDArray[np.float32]:
        return self.normalized(decode(verified_bytes(image)))

    def tokens(self, image: Image) -> list[int]:
        """Return what replaces an image's marker, with negative ids for its vectors."""
        vectors = image_ids(image, self.digest, self.vector_count(image))
        tokens = []
        for part in self.layout(image.width, image.height):
            if isinstance(part, str):
                tokens += self._ids(part)
            else:
                tokens += vectors[:part].tolist()
                vectors = vectors[part:]
        return tokens

    def marker_starts(self, ids: list[int]) -> list[int]:
        """Return each position at which `ids` has a marker."""
        marker = self.marker
        firsts = (at for at, token in enumerate(ids) if token == marker[0])
        return [at for at in firsts if ids[at : at + len(marker)] == marker]

    def expanded(self, ids: Sequence[int], images: Sequence[Image]) -> list[int]:
        """Return `ids` with each marker replaced by its image's `tokens`."""
        ids = list(ids)
        starts = self.marker_starts(ids)
        if len(starts) != len(images):
            raise ValueError(f"the prompt has {len(starts)} of {self.marker_text} and {len(images)} image(s)")
        for start, image in zip(reversed(starts), reversed(images), strict=True):
            ids[start : start + len(self.marker)] = self.tokens(image)
        return ids

    def collapsed(self, ids: Sequence[int], images: Sequence[Image]) -> list[int]:
        """Return `ids` with a marker for each image, even for one that they end in. It undoes `expanded`."""
        collapsed: list[int] = []
        rest = list(ids)
        for image in images:
            tokens = self.tokens(image)
            header = next(index for index, token in enumerate(tokens) if token < 0)
            if tokens[header] not in rest:  # the ids end before its first vector
                break
            start = rest.index(tokens[header]) - header
            collapsed += rest[:start] + self.marker
            rest = rest[start + len(tokens) :]
        return collapsed + rest

    def for_vllm(self, ids: Sequence[int], images: Sequence[Image]) -> list[int]:
        """Return the token ids to send to vLLM beside the images."""
        collapsed = self.collapsed(ids, images)
        if self.vllm_expands:
            return collapsed
        return self.with_placeholders(self.expanded(collapsed, self.seen_in(ids, images)))

    def with_placeholders(self, ids: Sequence[int]) -> list[int]:
        """Return the ids that an engine has for these expanded ones."""
        return list(with_placeholders(np.array(ids, np.int32), self.placeholder).tolist())

    def seen_in(self, ids: Sequence[int], images: Sequence[Image]) -> Sequence[Image]:
        """Return the first `images`, up to the last one that has a vector in `ids`."""
        starts = np.cumsum([0, *map(self.vector_count, images)])[:-1]
        return images[: int((starts < sum(token < 0 for token in ids)).sum())]

    def _ids(self, text: str) -> list[int]:
        if text not in self._encoded:
            # Given any option, Kimi's Python tokenizer takes a slow path that adds spaces. It needs none.
            options = {"add_special_tokens": False} if self._tokenizer.encode("") else {}
            self._encoded[text] = list(self._tokenizer.encode(text, **options))
        return self._encoded[text]
