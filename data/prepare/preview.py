"""A sample as text, with its supervised tokens marked."""

import itertools
from collections.abc import Iterator

from rich.text import Text

from eagle3_mla.console import printable
from eagle3_mla.data.chat.template import ChatTemplate
from eagle3_mla.data.stores.tokens import Sample

LEGEND = "Supervised tokens are green, between ⟦ and ⟧."
_OWN_BRACKETS = str.maketrans({"⟦": r"\u27e6", "⟧": r"\u27e7"})


def marked_text(sample: Sample, template: ChatTemplate) -> Text:
    """Return the sample as styled text.

    Brackets mark the tokens too, for logs without colour. Those in the sample itself are escaped.
    """
    text = Text()
    sizes = _sizes_by_vector(sample, template)
    pairs = zip(sample.tokens.tolist(), sample.mask.tolist(), strict=True)
    for supervised, run in itertools.groupby(pairs, key=lambda pair: pair[1]):
        piece = _decoded([token for token, _ in run], template, sizes)
        piece = printable(piece, multiline=True).translate(_OWN_BRACKETS)
        text.append(f"⟦{piece}⟧" if supervised else piece, style="green" if supervised else "dim")
    return text


def _sizes_by_vector(sample: Sample, template: ChatTemplate) -> Iterator[str]:
    for image in sample.images:
        assert template.images
        yield from [f"{image.width}x{image.height}"] * template.images.processor.vector_count(image)


def _decoded(tokens: list[int], template: ChatTemplate, sizes: Iterator[str]) -> str:
    """Return the tokens as text, with a note for each run of an image's vectors."""
    pieces = []
    for is_image, run in itertools.groupby(tokens, key=lambda token: token < 0):
        ids = list(run)
        if is_image:
            size, *_ = list(itertools.islice(sizes, len(ids))) or ["?"]
            pieces.append(f"[{len(ids):,} tokens of a {size} image]")
        else:
            pieces.append(template.decode(ids))
    return "".join(pieces)
