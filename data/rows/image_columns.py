"""The images that a data set keeps in a column, and their places in the row's messages."""

from collections.abc import Iterator, Sequence

from eagle3_mla.data.conversations.content_parts import IMAGE_KEYS, image_references
from eagle3_mla.data.conversations.conversation import BadImage, ImageReference, Message, Part
from eagle3_mla.data.rows.row_context import RowContext

_MARK = "<image>"
_COLUMNS = (*IMAGE_KEYS, "image_urls", "image_path", "image_paths", "image_base64")


def column_images(context: RowContext) -> list[ImageReference]:
    row = context.row
    if context.mapped.images:
        return image_references([row.take(row.find([context.mapped.images]))])
    if row.top.keys().isdisjoint(_COLUMNS):
        return []
    return images_inside(context, "")


def images_inside(context: RowContext, inside: str) -> list[ImageReference]:
    """Return the images of the row, or of a request in it. `inside` is the request's column and a dot."""
    names = (inside + name for name in _COLUMNS)
    key = next((name for name in names if context.row.peek(name)), None)
    return image_references(context.row.take(key)) if key else []


def with_column_images(messages: Sequence[Message], images: Sequence[ImageReference]) -> list[Message]:
    """Put the images at the parts that have no source, or else at the marks, or else before the question.

    Messages that carry images of their own have no marks: there, `<image>` is only text.
    """
    if not any(message.parts for message in messages):
        messages = _with_places(messages, len(images))
    places = [place for message in messages for place in _places(message.parts)]
    if not places and any(message.parts for message in messages):
        return list(messages)  # the column repeats what the messages hold
    if len(places) != len(images):
        raise BadImage(
            "misplaced image", f"the row has {len(images)} images and {len(places)} places for one"
        )
    indices = [place.index for place in places if place.index is not None]
    is_numbered = sorted(indices) == list(range(len(images)))
    waiting = iter([images[index] for index in indices] if is_numbered else images)
    return [
        message.with_parts([next(waiting) if _is_place(part) else part for part in message.parts])
        if message.parts
        else message
        for message in messages
    ]


def _with_places(messages: Sequence[Message], count: int) -> list[Message]:
    placed = [
        message.with_parts(list(_split_at_marks(message.content)))
        if message.role in ("user", "tool")
        else message
        for message in messages
    ]
    first = next((index for index, message in enumerate(placed) if message.role == "user"), None)
    if first is not None and not any(message.parts for message in placed):
        placed[first] = placed[first].with_parts([*[ImageReference(None)] * count, placed[first].content])
    return placed


def _split_at_marks(text: str) -> Iterator[Part]:
    first, *rest = text.split(_MARK)
    yield first
    for piece in rest:
        yield ImageReference(None)
        yield piece


def _places(parts: Sequence[Part]) -> list[ImageReference]:
    return [part for part in parts if isinstance(part, ImageReference) and _is_place(part)]


def _is_place(part: Part) -> bool:
    return isinstance(part, ImageReference) and part.value is None
