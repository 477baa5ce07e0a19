"""Images in a prompt: the template writes a marker for each, which the target's processor replaces."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from eagle3_mla.data.conversations.conversation import BadImage
from eagle3_mla.model.storage.model_files import ModelFiles
from eagle3_mla.model.target.tokenizer import Tokenizer
from eagle3_mla.model.vision.image import Image
from eagle3_mla.model.vision.processor import ImageProcessor
from eagle3_mla.model.vision.processors import load_processor, why_no_images

NOT_WRITTEN = "an image that the chat template leaves out"


class TargetImages:
    """What a target makes of images. Nothing is loaded until a row has one.

    `options` are `target.image_options`. Without `keep`, rows with images are dropped for any target.
    """

    def __init__(
        self, files: ModelFiles, options: Mapping[str, Any], tokenizer: Tokenizer, keep: bool = True
    ) -> None:
        self._files = files
        self._options = options
        self._tokenizer = tokenizer
        self._keep = keep

    @cached_property
    def refusal(self) -> str | None:
        """Why rows with images are dropped, or None if they are kept."""
        if not self._keep:
            return "data.images is drop"
        return None if self._processor else why_no_images(self._files)

    @property
    def processor(self) -> ImageProcessor:
        assert self._processor
        return self._processor

    @property
    def digest(self) -> str:
        return self.processor.digest

    def escaped(self, value: Any) -> Any:
        """Return messages or tools with a space in each marker that their text spells, as SGLang does.

        An engine would give such a marker the next image, or refuse the request.
        """
        if isinstance(value, dict):
            return {self.escaped(key): self.escaped(entry) for key, entry in value.items()}
        if isinstance(value, list | tuple):
            return list(map(self.escaped, value))
        for marker in self._markers if isinstance(value, str) else ():
            value = value.replace(marker, f"{marker[0]} {marker[1:]}")
        return value

    def as_text(self, parts: Sequence[Mapping[str, Any]]) -> str:
        """Return content parts as vLLM gives them to a chat program: a line for each, the markers first."""
        markers = [self.processor.marker_text for part in parts if part["type"] == "image"]
        return "\n".join([*markers, *(part["text"] for part in parts if part["type"] == "text")])

    def expanded(self, text: str, ids: list[int], images: Sequence[Image], limit: int | None) -> list[int]:
        """Return the `ids` of a rendered `text` with each marker replaced by its image's tokens.

        With a `limit`, the ids may end anywhere after twice that many, as those of `ChatTemplate.encode` do.
        """
        starts = self.processor.marker_starts(ids)
        may_be_cut = limit is not None and len(ids) > 2 * limit
        if text.count(self.processor.marker_text) != len(images) or (
            len(starts) != len(images) and not may_be_cut
        ):
            raise BadImage(NOT_WRITTEN, "it may take none in a tool's result")
        expanded: list[int] = []
        position = 0
        for start, image in zip(starts, images, strict=False):
            expanded += ids[position:start] + self.processor.tokens(image)
            position = start + len(self.processor.marker)
            if limit is not None and len(expanded) > 2 * limit:
                return expanded
        return expanded + ids[position:]

    def require_no_marker(self, ids: list[int]) -> None:
        """Refuse expanded ids that still hold a marker. Only a reply can, since prompts are `escaped`."""
        if self.processor.placeholder in ids or self.processor.marker_starts(ids):
            raise BadImage("misplaced image", "a reply spells the target's placeholder for an image")

    @cached_property
    def _processor(self) -> ImageProcessor | None:
        return load_processor(self._files, self._options, self._tokenizer)

    @cached_property
    def _markers(self) -> set[str]:
        return {self.processor.marker_text, self._tokenizer.decode([self.processor.placeholder])} - {""}
