"""An image in a prompt, and the ids that stand for it. It needs no torch.

Engines repeat one placeholder token at the positions that take an image's vectors. Here those positions
have negative ids, which are drawn from a hash of the image. So whatever compares token ids (a store's keys,
shared prefixes, the split) tells two pictures apart, and a lookup that forgot about images fails.
"""

import base64
import hashlib
import io
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

# The formats that are read, by PIL's names. Each engine and API takes these.
IMAGE_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")


@dataclass(frozen=True)
class Image:
    """An image file, known by the SHA-256 of its bytes. `source` holds the bytes, or names their file."""

    digest: str
    width: int
    height: int
    source: bytes | Path = field(compare=False, repr=False)

    def read(self) -> bytes:
        return self.source if isinstance(self.source, bytes) else self.source.read_bytes()


def data_url(image: Image) -> str:
    """Return the image's own bytes as a URL, so that a server decodes what we decode."""
    import PIL.Image

    content = image.read()
    name = str(PIL.Image.open(io.BytesIO(content)).format).replace("MPO", "JPEG")  # a camera's JPEG
    return f"data:image/{name.lower()};base64,{base64.b64encode(content).decode()}"


def image_ids(image: Image, processor: str, count: int) -> NDArray[np.int32]:
    """Return the ids of an image's `count` vectors. `processor` is a digest of what decides its pixels."""
    stream = hashlib.shake_128(f"{image.digest} {processor} {count}".encode()).digest(4 * count)
    return np.frombuffer(stream, "<i4") | np.int32(-(2**31))


def with_placeholders(tokens: NDArray[np.int32], placeholder: int) -> NDArray[np.int32]:
    """Return the token ids that an engine has for these."""
    return np.where(tokens < 0, np.int32(placeholder), tokens)


def image_positions(tokens: NDArray[np.int32]) -> int:
    """Return how many of these tokens stand for an image's vectors."""
    return int(np.count_nonzero(tokens < 0))
