"""The `data` section."""

from eagle3_mla.recipe.section import Count, Section, Share


class DataSettings(Section):
    path: str
    """The conversations. `builtin:NAME` is a sample shipped with the package."""
    max_length: Count = 4096
    """Tokens in a sample; a longer one is cut."""
    held_out: Share = 0.02
    """Share of the conversations that is kept out of training, to measure acceptance."""
