"""The limits on an image, and the proof that it can be decoded."""

import hashlib
import io
import warnings

from eagle3_mla.data.conversations.conversation import BadImage
from eagle3_mla.model.vision.decoding import decode
from eagle3_mla.model.vision.image import IMAGE_FORMATS, Image

MAX_IMAGE_BYTES = 32_000_000
MAX_IMAGE_PIXELS = 64_000_000
UNREADABLE = "unreadable image"


def too_large(limit: str) -> BadImage:
    return BadImage("image too large", f"an image may have {limit}")


def require_byte_count(size: int) -> None:
    if size > MAX_IMAGE_BYTES:
        raise too_large(f"{MAX_IMAGE_BYTES:,} bytes")


def from_header(content: bytes) -> Image:
    """Return the image with the size that its header states. Nothing is decoded."""
    import PIL.Image

    require_byte_count(len(content))
    try:
        with warnings.catch_warnings(action="ignore"):
            width, height = PIL.Image.open(io.BytesIO(content), formats=IMAGE_FORMATS).size
    except PIL.Image.DecompressionBombError:
        raise too_large(f"{MAX_IMAGE_PIXELS:,} pixels") from None
    except Exception:  # each format's reader has errors of its own
        raise BadImage(
            UNREADABLE, f"it is none of {', '.join(IMAGE_FORMATS)}, or its start is damaged"
        ) from None
    if width * height > MAX_IMAGE_PIXELS:
        raise too_large(f"{MAX_IMAGE_PIXELS:,} pixels")
    return Image(hashlib.sha256(content).hexdigest(), width, height, content)


def fully_decoded(image: Image) -> Image:
    """Decode the image as capture will, and return it with its upright size."""
    try:
        with warnings.catch_warnings(action="ignore"):
            width, height = decode(image.read()).size
    except MemoryError:
        raise
    except Exception:
        raise BadImage(UNREADABLE, "it is damaged or cut short") from None
    return Image(image.digest, width, height, image.source)
