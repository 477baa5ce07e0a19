"""What a head gets as its token input at the positions of a prompt's images."""

from collections.abc import Sequence

from torch import Tensor

from eagle3_mla.model.heads.base import Head
from eagle3_mla.model.heads.config import HeadConfig
from eagle3_mla.model.heads.kinds import kind_of
from eagle3_mla.model.target.config import TargetConfig
from eagle3_mla.recipe.train import ImageInput

_INPUT_NAMES: dict[ImageInput, str] = {
    "placeholder": "the placeholder's embedding",
    "vectors": "the image's vectors",
}


def image_inputs_for(heads: Sequence[HeadConfig], asked: ImageInput | None = None) -> list[ImageInput | None]:
    """Return each head's input, or None for a head that reads no token of the prompt.

    By default it is what vLLM gives the head's kind. But if a head was trained for only one of its engines,
    the last such head decides for all, since heads are compared as one engine would serve them.
    """
    for head in reversed(heads):
        if head.images and len(head.images.inputs) == 1 < len(kind_of(head).served_image_inputs):
            asked = asked or head.images.inputs[0]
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


def describe_input(head: HeadConfig, image_input: ImageInput) -> str:
    """Describe an input with the engines that give it to this kind of head."""
    engines = [engine for engine, given in kind_of(head).image_inputs.items() if given == image_input]
    return f"{_INPUT_NAMES[image_input]} (as in {' and '.join(engines) or 'no engine'})"


def image_input_notes(heads: Sequence[HeadConfig], measured: Sequence[ImageInput | None]) -> list[str]:
    """Say which engines the figures on images hold for, and how to measure for the others."""
    notes = []
    for head, image_input in zip(heads, measured, strict=True):
        if image_input is None:
            continue
        kind = kind_of(head)
        note = f"At an image's positions, {kind.a_head} got {describe_input(head, image_input)}."
        for other in kind.served_image_inputs:
            if other != image_input:
                note += f" --image-input {other} gives it {describe_input(head, other)}."
        notes.append(note)
    return list(dict.fromkeys(notes))
