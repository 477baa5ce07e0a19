"""What a head gets as its token input at the positions of a prompt's images."""

from collections.abc import Sequence

from torch import Tensor

from eagle3_mla.model.heads.base import Head
from eagle3_mla.model.heads.config import HeadConfig
from eagle3_mla.model.heads.kinds import kind_of
from eagle3_mla.model.target.config import TargetConfig
from eagle3_mla.recipe.train import ImageInput


def image_inputs_for(heads: Sequence[HeadConfig], asked: ImageInput | None = None) -> list[ImageInput | None]:
    """Return each head's input: the one `asked` for, or else what vLLM gives its kind.

    A head that reads no token of the prompt has None.
    """
    served = (kind_of(head).served_image_inputs for head in heads)
    return [asked or inputs[0] if inputs else None for inputs in served]


def token_input(
    head: Head, target: TargetConfig, image_input: ImageInput | None, tokens: Tensor, vectors: Tensor | None
) -> Tensor:
    """Return what a drafter reads for a prompt's `tokens`. `vectors` has a row for each negative one."""
    if vectors is None:
        return tokens
    if image_input == "vectors":
        return head.with_image_vectors(tokens, vectors)
    assert target.image_token is not None
    return tokens.where(tokens >= 0, target.image_token)
