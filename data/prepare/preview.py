"""A sample as text, with its supervised tokens marked."""

import itertools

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
    pairs = zip(sample.tokens.tolist(), sample.mask.tolist(), strict=True)
    for supervised, run in itertools.groupby(pairs, key=lambda pair: pair[1]):
        piece = template.decode([token for token, _ in run])
        piece = printable(piece, multiline=True).translate(_OWN_BRACKETS)
        text.append(f"⟦{piece}⟧" if supervised else piece, style="green" if supervised else "dim")
    return text
