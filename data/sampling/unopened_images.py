"""Reading rows without opening their images, which would take far longer than their text."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from xxhash import xxh3_128_hexdigest

from eagle3_mla.data.conversations.conversation import (
    BadRow,
    Conversation,
    ImageReference,
    Message,
    Pretokenized,
    RenderedText,
    images_of,
)
from eagle3_mla.data.images.reader import ImageReader, Origin
from eagle3_mla.data.sources.records import Record
from eagle3_mla.model.vision.image import Image

Content = Conversation | RenderedText | Pretokenized


@dataclass(frozen=True)
class _KeepAll:
    refusal: str | None = None
    digest: str = ""


class _Unopened(ImageReader):
    def messages(
        self, messages: Sequence[Message], origin: Origin, store: bool = True
    ) -> tuple[Message, ...]:
        def with_images(message: Message) -> Message:
            parts = (_stand_in(part) if isinstance(part, ImageReference) else part for part in message.parts)
            return replace(message, parts=tuple(parts))

        return tuple(with_images(message) if message.parts else message for message in messages)


_READER = _Unopened(_KeepAll())


def unopened(record: Record) -> Content:
    """Return the row with an empty image for each of its own, known by its path, URL or encoded bytes."""
    return record.row(_READER).content


def image_count(content: Content) -> int:
    return len(images_of(content.messages)) if isinstance(content, Conversation) else 0


def has_more_images(records: Iterable[Record], limit: int) -> bool:
    """Return whether the rows name more than `limit` different images."""
    digests: set[str] = set()
    for record in records:
        with suppress(BadRow):
            if isinstance(content := unopened(record), Conversation):
                digests.update(image.digest for image in images_of(content.messages))
        if len(digests) > limit:
            return True
    return False


def _stand_in(reference: ImageReference) -> Image:
    return Image(xxh3_128_hexdigest(ascii(reference.value).encode()), 0, 0, b"")
