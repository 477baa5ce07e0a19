"""What a row holds, whatever shape it came in."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from eagle3_mla.errors import UserError
from eagle3_mla.model.vision.image import Image
from eagle3_mla.recipe.data import Role

THINK_OPEN = "<think>"
THINK_CLOSE = "</think>"
EXACT_COPY = "an exact copy of an earlier row"  # a reason for dropping a row
IMAGES_DROPPED = "has images or other media"  # another: the recipe or the target takes no images
UNANSWERED = "regeneration_failed"  # the column in which regeneration says why a row has no answer
# The reasons whose details hold only limits, positions, the names of columns and a template's own words.
LOGGABLE_REASONS = (
    *("unknown shape", "no request", "not a conversation", "prompt too long", "malformed tokens"),
    *("too large", "nested too deeply", "not valid JSON", "not valid Unicode"),
    *("too many cells", "too few cells", "no speaker", "no content", "refused by the chat template"),
    *(IMAGES_DROPPED, "image too large", "misplaced image"),
)


class BadRow(UserError):
    """A row that cannot be used. Rows are counted by `reason`; `detail` describes this row's fault."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(reason, detail)
        self.reason = reason
        self.detail = detail

    def __str__(self) -> str:
        return f"{self.reason}: {self.detail}" if self.detail else self.reason


class BadImage(BadRow):
    """A row that cannot be used because of one of its images."""


def example_for_log(location: str, reason: str, detail: str) -> str:
    """Name a dropped row for a log, which others may read. A detail that could quote the row is left out."""
    return f"{location}: {detail}" if detail and reason in LOGGABLE_REASONS else location


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str  # JSON text
    id: str | None = None


@dataclass(frozen=True)
class GeneratedTokens:
    """The ids of a reply as a model generated them, and a digest of its tokenizer and thinking mode."""

    ids: tuple[int, ...]
    tokenizer: str | None = None


@dataclass(frozen=True)
class ImageReference:
    """An image as a row gives it. An `ImageReader` turns it into an `Image`.

    `value` is a URL, a path, base64 text or bytes. None marks the place of an image from the row's column.
    """

    value: Any = field(repr=False)
    is_base64: bool = False
    index: int | None = None  # into the row's column of images


Part = str | Image | ImageReference


@dataclass(frozen=True)
class Message:
    role: Role
    content: str = ""
    reasoning: str | None = None
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None
    name: str | None = None
    cut_off: bool = False  # the reply was stopped, as by a length limit, before the model's stop token
    context_only: bool = False  # a reply that the data marks as not to be trained on
    prefilled: int = 0  # the characters of its reasoning and then its content that the client wrote
    generated: GeneratedTokens | None = None
    unread: tuple[str, ...] = field(default=(), compare=False)  # what else the data had here, for the report
    parts: tuple[Part, ...] = ()  # only if it has images: those and the pieces of `content`, in order

    @property
    def images(self) -> tuple[Image, ...]:
        return tuple(part for part in self.parts if isinstance(part, Image))

    @property
    def text_with_digests(self) -> str:
        """The text, with the digest of each image in its place."""
        if not self.parts:
            return self.content
        return "".join(f"\0{part.digest}" if isinstance(part, Image) else str(part) for part in self.parts)

    def with_parts(self, parts: Sequence[Part]) -> "Message":
        """Return the message with this text and these images."""
        text = "".join(part for part in parts if isinstance(part, str))
        has_images = not all(isinstance(part, str) for part in parts)
        return replace(self, content=text, parts=tuple(filter(None, parts)) if has_images else ())


def images_of(messages: Iterable[Message]) -> tuple[Image, ...]:
    return tuple(image for message in messages if message.parts for image in message.images)


@dataclass(frozen=True)
class RequestSettings:
    """What a row says of the request that it was. None stands for what it does not say."""

    thinking: bool | None = None
    variables: tuple[tuple[str, Any], ...] = ()  # the others that it gave the chat template
    temperature: float | None = None
    top_p: float | None = None
    is_request: bool = False  # it asks for one reply, and its earlier replies are history


@dataclass(frozen=True)
class Conversation:
    messages: tuple[Message, ...]
    tools: tuple[dict[str, Any], ...] = ()  # JSON schemas, passed on to the template
    may_be_rendered: bool = False  # a prompt and a completion, whose text may already carry the template
    served: RequestSettings = RequestSettings()

    @property
    def images(self) -> tuple[Image, ...]:
        return images_of(self.messages)


@dataclass(frozen=True)
class RenderedText:
    """A conversation with the chat template already applied."""

    text: str


@dataclass(frozen=True)
class Pretokenized:
    ids: tuple[int, ...]
    mask: tuple[bool, ...]
    conversation_id: str | None = None


@dataclass(frozen=True)
class Row:
    shape: str  # the columns that were read, for the report
    content: Conversation | RenderedText | Pretokenized
    unread: tuple[str, ...] = ()  # the names of the columns and other parts that were not
    notes: tuple[str, ...] = ()
    model: str | None = None  # the model that the row names as the author of its replies
