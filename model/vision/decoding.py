"""An image file's pixels, as vLLM gives them to a processor. PIL is imported when it is needed."""

import hashlib
import io
from contextlib import suppress
from typing import TYPE_CHECKING

from eagle3_mla.errors import UserError
from eagle3_mla.model.vision.image import Image

if TYPE_CHECKING:
    from PIL.Image import Image as Picture

_WHITE = (255, 255, 255)


def decode(data: bytes) -> "Picture":
    """Return the file's first frame in RGB: turned upright by its EXIF tag, and white where transparent.

    An `Image` has the size of this picture. A file that cannot be decoded raises what PIL raises.
    """
    import PIL.Image
    import PIL.ImageOps

    picture: Picture = PIL.Image.open(io.BytesIO(data))
    picture.load()
    with suppress(Exception):  # as in vLLM, a damaged tag is ignored
        picture = PIL.ImageOps.exif_transpose(picture)
    if picture.mode == "RGB" or not picture.has_transparency_data:
        return picture.convert("RGB")
    layer = picture.convert("RGBA")
    background = PIL.Image.new("RGB", picture.size, _WHITE)
    background.paste(layer, mask=layer.getchannel("A"))
    return background


def verified_bytes(image: Image) -> bytes:
    """Return the image's file, unless it has been lost or changed since its row was read."""
    try:
        data = image.read()
    except OSError as error:
        raise UserError(f"Cannot read the image {image.source!s}: {error.strerror}.") from error
    if hashlib.sha256(data).hexdigest() != image.digest:
        raise UserError(
            f"The image {image.source!s} is not as it was written. `eagle3-mla verify` says more."
        )
    return data
