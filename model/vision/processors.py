"""The image processors of Kimi, Mistral Large 3 and SmolVLM. None needs torchvision or OpenCV."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from eagle3_mla.errors import UserError
from eagle3_mla.model.storage import kimi_k3, mistral
from eagle3_mla.model.storage.config_json import config_json, image_token
from eagle3_mla.model.storage.model_files import ModelFiles
from eagle3_mla.model.vision.processor import ImageProcessor, Layout

if TYPE_CHECKING:
    from PIL.Image import Image as Picture

_SETTINGS_FILE = "preprocessor_config.json"


class KimiProcessor(ImageProcessor):
    """Kimi-K2.5 to K2.7: the picture is shrunk to a budget of patches, and padded with black."""

    name = "kimi_k25"
    marker_text = "<|media_pad|>"

    def read_settings(self) -> dict[str, Any]:
        given = self.files.json(_SETTINGS_FILE)
        if "media_proc_cfg" in given:
            given = given["media_proc_cfg"]
            merge = np.ravel(given["merge_kernel_size"])[0]
            patches = given["in_patch_limit"]
            side = given["patch_limit_on_one_side"]
        else:  # a copy that transformers has saved
            merge = given["merge_size"]
            patches = given["max_patches"]
            side = given["size"]["max_height"]
        if given.get("fixed_output_tokens"):
            raise ValueError("fixed_output_tokens is set, which is not implemented")
        sizes = _positive(patch=given["patch_size"], merge=merge, max_patches=patches, max_side=side)
        return sizes | {"mean": given["image_mean"], "std": given["image_std"]}

    def layout(self, width: int, height: int) -> Layout:
        return [math.prod(self._merged_patches(side) for side in self._resized(width, height))]

    def normalized(self, picture: "Picture") -> NDArray[np.float32]:
        from PIL.Image import Resampling

        size = self._resized(*picture.size)
        step = self.settings["patch"] * self.settings["merge"]
        width, height = (self._merged_patches(side) * step for side in size)
        padded = picture.resize(size, Resampling.BICUBIC).crop((0, 0, width, height))
        return _standardized(np.asarray(padded, np.float32), self.settings)

    def _resized(self, width: int, height: int) -> tuple[int, int]:
        patch = self.settings["patch"]
        longest = self.settings["max_side"] * patch
        patches = max(width // patch, 1) * max(height // patch, 1)
        scale = min(1.0, math.sqrt(self.settings["max_patches"] / patches), longest / max(width, height))
        return max(int(width * scale), 1), max(int(height * scale), 1)

    def _merged_patches(self, side: int) -> int:
        return math.ceil(side / (self.settings["patch"] * self.settings["merge"]))


class KimiK3Processor(KimiProcessor):
    """Kimi-K3, whose prompt states the picture's size. Only a server has its tower."""

    name = kimi_k3.TYPE
    marker_is_placeholder = False

    @property
    def marker_text(self) -> str:  # type: ignore[override]
        return str(self.config.get("image_placeholder", "<|kimi_image_placeholder|>"))

    def layout(self, width: int, height: int) -> Layout:
        header = f"<|media_begin|>image {width}x{height}<|media_content|>"
        return [header, *super().layout(width, height), "<|media_end|>"]


class MistralProcessor(ImageProcessor):
    """Mistral Large 3: the picture is stretched to whole merged patches, and each row of them is marked."""

    name = mistral.TYPE
    marker_text = "[IMG]"
    vllm_expands = False

    def read_settings(self) -> dict[str, Any]:
        from mistral_common.tokens.tokenizers.image import DATASET_MEAN, DATASET_STD

        given = self.files.json(mistral.TEKKEN)["image"]
        sizes = _positive(
            patch=given["image_patch_size"],
            merge=given.get("spatial_merge_size", 1),
            max_side=given["max_image_size"],
        )
        return sizes | {"mean": list(DATASET_MEAN), "std": list(DATASET_STD)}

    def layout(self, width: int, height: int) -> Layout:
        columns, rows = self._grid(width, height)
        row: Layout = [columns, "[IMG_BREAK]"]
        return [*row * (rows - 1), columns, "[IMG_END]"]

    def normalized(self, picture: "Picture") -> NDArray[np.float32]:
        import torch

        step = self.settings["patch"] * self.settings["merge"]
        columns, rows = self._grid(*picture.size)
        planes = torch.from_numpy(np.array(picture, np.float32)).permute(2, 0, 1)[None]
        # mistral-common resizes with OpenCV. Torch has the same cubic, and PIL another one.
        resized = torch.nn.functional.interpolate(planes, (rows * step, columns * step), mode="bicubic")
        return _standardized(resized[0].permute(1, 2, 0).numpy(), self.settings)

    def _grid(self, width: int, height: int) -> tuple[int, int]:
        step = self.settings["patch"] * self.settings["merge"]
        excess = max(max(width, height) / self.settings["max_side"], 1)
        columns, rows = (math.ceil(max(round(side / excess), 1) / step) for side in (width, height))
        return columns, rows


class Idefics3Processor(ImageProcessor):
    """SmolVLM: square tiles row by row, and then the whole picture as one more. transformers cuts them."""

    name = "idefics3"
    marker_text = "<image>"
    option_names = ("do_image_splitting", "size")
    _KEYS = ("do_image_splitting", "size", "max_image_size", "resample", "image_mean", "image_std")
    _BORDER = "<fake_token_around_image>"

    def read_settings(self) -> dict[str, Any]:
        given = self.files.json(_SETTINGS_FILE) | self.options
        if off := [key for key in ("do_resize", "do_rescale", "do_normalize") if not given.get(key, True)]:
            raise ValueError(f"{off[0]} is off, which is not implemented")
        tile = _positive(tile=given["max_image_size"]["longest_edge"])["tile"]
        if not isinstance(given["do_image_splitting"], bool):
            raise UserError("target.image_options.do_image_splitting must be true or false.")
        # With any other size, transformers counts other tiles than it cuts.
        sizes = [{"longest_edge": edge} for edge in range(tile, 4097, tile)]
        if given["size"] not in sizes:
            raise UserError(
                f"target.image_options.size must be {{longest_edge: N}}, with N a multiple of {tile} up to "
                f"4096. It is {given['size']}."
            )
        patches = tile // self.config["vision_config"]["patch_size"]
        vectors = (patches // self.config.get("scale_factor", 2)) ** 2
        return {key: given[key] for key in self._KEYS} | {"tile_vectors": vectors}

    def layout(self, width: int, height: int) -> Layout:
        _, rows, columns = self._tiler.get_number_of_image_patches(height, width, {})
        vectors = self.settings["tile_vectors"]
        layout: Layout = []
        before = ""
        for row in range(1, rows + 1):
            for column in range(1, columns + 1):
                layout += [f"{before}{self._BORDER}<row_{row}_col_{column}>", vectors]
                before = "\n" if column == columns else ""
        before = "\n\n" if rows else ""
        return [*layout, f"{before}{self._BORDER}<global-img>", vectors, self._BORDER]

    def normalized(self, picture: "Picture") -> NDArray[np.float32]:
        return np.asarray(self._tiler([[picture]])["pixel_values"][0], np.float32)

    @cached_property
    def _tiler(self) -> Any:
        from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

        return Idefics3ImageProcessorPil(**{key: self.settings[key] for key in self._KEYS})


_PROCESSORS: dict[str, type[ImageProcessor]] = {
    each.name: each for each in (KimiProcessor, KimiK3Processor, MistralProcessor, Idefics3Processor)
}


def load_processor(
    files: ModelFiles, options: Mapping[str, Any], tokenizer: Any = None
) -> ImageProcessor | None:
    """Return the target's processor, or None if it takes no images. `options` are `target.image_options`."""
    return processor_of(files, config_json(files), options, tokenizer)


def processor_of(
    files: ModelFiles, config: Mapping[str, Any], options: Mapping[str, Any], tokenizer: Any = None
) -> ImageProcessor | None:
    if image_token(config) is not None:
        return _PROCESSORS[config["model_type"]](files, config, options, tokenizer)
    if options:
        raise UserError(f"target.image_options is set, and {why_no_images(files)}.")
    return None


def why_no_images(files: ModelFiles) -> str:
    """Return, as a clause, why `load_processor` has no processor for a target."""
    config = config_json(files)
    if config.get("vision_config"):
        return f"the vision tower of {files.name} (model_type {config.get('model_type')}) is not supported"
    return f"{files.name} has no vision tower"


def _positive(**sizes: Any) -> dict[str, Any]:
    if wrong := [name for name, size in sizes.items() if int(size) != size or size < 1]:
        raise ValueError(f"its {wrong[0]} is {sizes[wrong[0]]!r}, not a positive integer")
    return {name: int(size) for name, size in sizes.items()}


def _standardized(values: NDArray[np.float32], settings: Mapping[str, Any]) -> NDArray[np.float32]:
    """Return colours from 0 to 255, [height, width, 3], as one tile with the mean and deviation removed."""
    mean = np.array(settings["mean"], np.float32)
    deviation = np.array(settings["std"], np.float32)
    return np.ascontiguousarray(((values / 255 - mean) / deviation).transpose(2, 0, 1)[None])
