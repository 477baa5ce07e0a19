"""The columns in which a token store lists the images of a split's samples. Text-only splits have none."""

from array import array
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from eagle3_mla.data.images.folder import ImageFolder, file_name
from eagle3_mla.model.vision.image import Image

IMAGE_COLUMNS = ("images", "image_counts", "image_tokens")  # the first is by image, the others by sample
_IMAGE = np.dtype([("digest", "V32"), ("width", "<i4"), ("height", "<i4")])


class ImageColumnWriter:
    def __init__(self, folder: Path, split: str) -> None:
        self._paths = [folder / f"{split}.{name}" for name in IMAGE_COLUMNS]
        self._folder = ImageFolder.beside(folder)
        self._samples = array("q")  # this and the following are by sample with images
        self._counts = array("i")
        self._tokens = array("i")

    def add(self, index: int, images: Sequence[Image], tokens: NDArray[np.int32]) -> None:
        stored = map(self._folder.add, images)
        entries = [(bytes.fromhex(image.digest), image.width, image.height) for image in stored]
        with self._paths[0].open("ab") as file:
            file.write(np.array(entries, _IMAGE).tobytes())
        self._samples.append(index)
        self._counts.append(len(images))
        self._tokens.append(int((tokens < 0).sum()))

    def finish(self, samples: int) -> None:
        if not self._samples:
            return
        for path, values in zip(self._paths[1:], (self._counts, self._tokens), strict=True):
            column = np.zeros(samples, "<i4")
            column[np.asarray(self._samples)] = values
            column.tofile(path)


class ImageColumns:
    """The images of each sample. `counts` and `tokens` give their number, and that of their positions."""

    def __init__(self, folder: Path, split: str) -> None:
        images, counts, tokens = (folder / f"{split}.{name}" for name in IMAGE_COLUMNS)
        self.counts = np.fromfile(counts, "<i4")
        self.tokens = np.fromfile(tokens, "<i4")
        self._images = np.memmap(images, _IMAGE, "r")
        self._ends = np.cumsum(self.counts)
        self._folder = ImageFolder.beside(folder)

    def __getitem__(self, index: int) -> tuple[Image, ...]:
        return self._as_images(self._images[self._ends[index] - self.counts[index] : self._ends[index]])

    def file_names(self) -> set[str]:
        return set(map(file_name, self._as_images(np.unique(self._images))))

    def _as_images(self, entries: NDArray[np.void]) -> tuple[Image, ...]:
        listed = (Image(digest.hex(), width, height, b"") for digest, width, height in entries.tolist())
        return tuple(map(self._folder.located, listed))
