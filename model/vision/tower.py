"""A target's vision tower, which turns images into the vectors that enter its first layer."""

from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from eagle3_mla.errors import UserError
from eagle3_mla.model.machine import NO_MEMORY, Memory
from eagle3_mla.model.storage.checksums.weights import weight_file_digests
from eagle3_mla.model.storage.config_json import TOWER_TENSORS
from eagle3_mla.model.storage.model_files import reading_config
from eagle3_mla.model.storage.tensor_files import TensorFiles
from eagle3_mla.model.vision.cpu_products import use_cpu_products
from eagle3_mla.model.vision.encoders import ENCODERS, Encoder
from eagle3_mla.model.vision.image import Image
from eagle3_mla.model.vision.processor import ImageProcessor

CACHE_BYTES = 1 << 30  # of vectors in host memory: 18 of Kimi's largest images


class TowerWeights:
    """The tower's part of a target's files. Nothing is downloaded before `fetch`."""

    def __init__(self, stored: TensorFiles, config: Mapping[str, Any]) -> None:
        self.stored = stored
        self._config = config
        self._name = stored.files.name

    @cached_property
    def file_of(self) -> dict[str, str]:
        return {name: file for name, file in self.stored.file_of.items() if name.startswith(TOWER_TENSORS)}

    @property
    def files(self) -> list[str]:
        return sorted(set(self.file_of.values()))

    @property
    def is_in_transformers(self) -> bool:
        return self._config["model_type"] in ENCODERS

    def digests(self) -> dict[str, str]:
        """Return a digest of each of the tower's files that is on this disk."""
        here = [file for file in self.files if self.stored.files.on_disk(file)]
        return dict(zip(here, weight_file_digests(list(map(self.stored.open, here))), strict=True))

    def empty(self) -> Encoder:
        """Return the tower on the meta device."""
        if not self.is_in_transformers:
            raise UserError(
                f"transformers does not have the vision tower of {self._name}. Only a server does."
            )
        with reading_config(f"vision config of {self._name}"), torch.device("meta"):
            return ENCODERS[self._config["model_type"]](self._config).requires_grad_(False).eval()

    def check(self) -> None:
        """Refuse tensors that do not fit the config, from the files' headers alone."""
        encoder = self.empty()
        found: dict[str, Tensor] = {}
        headers = {file: self.stored.header(file) for file in self.files}
        for name, file in self.file_of.items():
            entry = (headers[file] or {}).get(name)
            if entry is None:
                raise UserError(f"{self._name} lacks {name} of its vision tower, which should be in {file}.")
            if entry["dtype"] not in ("BF16", "F16", "F32"):
                raise UserError(
                    f"{self._name} stores {name} in {entry['dtype']}. No quantised tower is read."
                )
            with reading_config(f"tensor {name} of {self._name}"):
                found |= encoder.converted(name, torch.empty(entry["shape"], device="meta"))
        wanted = {name: list(tensor.shape) for name, tensor in encoder.state_dict().items()}
        shapes = {name: list(tensor.shape) for name, tensor in found.items()}
        if wrong := sorted(name for name in wanted | shapes if wanted.get(name) != shapes.get(name)):
            raise UserError(
                f"The vision tower of {self._name} does not fit its config in {len(wrong):,} tensor(s). For "
                f"{wrong[0]}, the files have {shapes.get(wrong[0], 'nothing')} and the config implies "
                f"{wanted.get(wrong[0], 'nothing')}."
            )

    def fetch(self) -> None:
        self.check()
        self.stored.files.fetch(self.files)

    def load(self, device: torch.device, dtype: torch.dtype) -> Encoder:
        self.fetch()
        encoder = self.empty()
        for name, module in list(encoder.tower.named_modules()):
            if dict(module.named_buffers(recurse=False)):  # tables of positions, which no file holds
                encoder.tower.set_submodule(name, type(module)(encoder.tower.config).requires_grad_(False))
        state: dict[str, Tensor] = {}
        for name, file in self.file_of.items():
            state |= encoder.converted(name, self.stored.open(file).read(name).to(device, dtype))
        encoder.load_state_dict(state, assign=True)
        if device.type == "cpu":
            use_cpu_products(encoder, dtype)
        return encoder.to(device)


class VisionTower:
    """A tower that is downloaded and loaded for its first image, and remembers its latest images' vectors.

    Each image runs alone, so its vectors do not depend on which others came with it.
    """

    def __init__(
        self, weights: TowerWeights, processor: ImageProcessor, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.weights = weights
        self.processor = processor
        self.device = device
        self.dtype = dtype
        self.on_image: Callable[[], object] = lambda: None  # called after each image that had to be run
        self._encoder: Encoder | None = None
        self._cache: OrderedDict[str, Tensor] = OrderedDict()
        self._cached_bytes = 0

    def memory(self) -> Memory:
        """Return the memory for the weights, the largest image and the cache. No weight is read."""
        if not self.weights.is_in_transformers:
            return NO_MEMORY
        encoder = self.weights.empty()
        weights = sum(tensor.numel() for tensor in encoder.parameters()) * self.dtype.itemsize
        return Memory(
            weights + encoder.activation_bytes(self.processor.most_vectors, self.dtype), CACHE_BYTES
        )

    def load(self) -> Encoder:
        if self._encoder is None:
            self._encoder = self.weights.load(self.device, self.dtype)
        return self._encoder

    def unload(self) -> None:
        """Free the weights. The vectors that are remembered stay."""
        self._encoder = None

    def clear(self) -> None:
        """Forget all vectors."""
        self._cache.clear()
        self._cached_bytes = 0

    def vectors(self, images: Sequence[Image], start: int = 0, stop: int | None = None) -> Tensor:
        """Return the rows `start` to `stop` of the images' joined vectors, on the host. There must be some.

        An image that has none of these rows is not run.
        """
        parts = []
        first = 0
        for image in images:
            end = first + self.processor.vector_count(image)
            until = end if stop is None else min(stop, end)
            if max(start, first) < until:
                parts.append(self._of(image)[max(start - first, 0) : until - first])
            first = end
        assert parts and first >= (stop or 0), "image positions came without their images"
        return torch.cat(parts)

    @torch.no_grad()
    def _of(self, image: Image) -> Tensor:
        if image.digest not in self._cache:
            pixels = torch.from_numpy(self.processor.pixels(image)).to(self.device, self.dtype)
            with torch.autocast(self.device.type, enabled=False):
                vectors = self.load()(pixels).cpu()
            if len(vectors) != (count := self.processor.vector_count(image)):
                raise UserError(
                    f"The vision tower of {self.processor.files.name} gives {len(vectors):,} vectors for an "
                    f"image of {image.width}x{image.height}, and its processor counts {count:,}."
                )
            self._cache[image.digest] = vectors
            self._cached_bytes += vectors.nbytes
            self.on_image()
        self._cache.move_to_end(image.digest)
        while self._cached_bytes > CACHE_BYTES and len(self._cache) > 1:
            self._cached_bytes -= self._cache.popitem(last=False)[1].nbytes
        return self._cache[image.digest]
