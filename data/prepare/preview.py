"""A sample as text, with its supervised tokens marked."""

import itertools
import re

from rich.text import Text

from eagle3_mla.data.chat.template import ChatTemplate
from eagle3_mla.data.stores.tokens import Sample

LEGEND = "Supervised tokens are green, between ⟦ and ⟧."
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069⟦⟧]")


def marked_text(sample: Sample, template: ChatTemplate) -> Text:
    """The brackets show where colours do not. The sample's own brackets and control codes are escaped."""
    text = Text()
    pairs = zip(sample.tokens.tolist(), sample.mask.tolist(), strict=True)
    for supervised, run in itertools.groupby(pairs, key=lambda pair: pair[1]):
        piece = template.decode([token for token, _ in run])
        piece = _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), piece)
        text.append(f"⟦{piece}⟧" if supervised else piece, style="green" if supervised else "dim")
    return text
