"""What a head's config records of its training on images. No engine reads it, and it needs no torch."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from eagle3_mla.errors import UserError
from eagle3_mla.model.storage.mistral import PARAMS
from eagle3_mla.model.storage.model_files import ModelFiles
from eagle3_mla.recipe.draft import TARGETS_OWN
from eagle3_mla.recipe.train import ImageInput

IMAGES_KEY = "eagle3_mla_images"


@dataclass(frozen=True)
class ImageTraining:
    """A head's latest training on images."""

    inputs: tuple[ImageInput, ...]  # none, if the head reads no token of the prompt
    options: str = "{}"  # `target.image_options` as JSON, since a head's config is hashed
    text_since: bool = False  # it has been fine-tuned on text alone since

    def to_json(self) -> dict[str, Any]:
        return {
            "inputs": list(self.inputs),
            "image_options": json.loads(self.options),
            "text_since": self.text_since,
        }


def with_image_training(config: Mapping[str, Any], images: ImageTraining | None) -> dict[str, Any]:
    """Return a head's config with the record, if there is one."""
    return {**config, IMAGES_KEY: images.to_json()} if images else dict(config)


def recorded_image_training(head: str | Path) -> ImageTraining | None:
    """Return the record of a stored head. The target's own MTP layer has none."""
    if head == TARGETS_OWN and not Path(head).is_dir():
        return None
    files = ModelFiles(head)
    match (files.optional_json("config.json") or files.optional_json(PARAMS)).get(IMAGES_KEY):
        case None:
            return None
        case {"inputs": list(inputs), "image_options": dict(options), "text_since": bool(text_since)} if all(
            each in get_args(ImageInput) for each in inputs
        ):
            return ImageTraining(tuple(inputs), json.dumps(options), text_since)
    raise UserError(f"{IMAGES_KEY} in the config of the head {head} is damaged. Fetch the head again.")
