"""What `check` and the model card say of a head and images."""

from eagle3_mla.model.heads.config import HeadConfig
from eagle3_mla.model.heads.kinds import kind_of
from eagle3_mla.recipe.train import ImageInput

_INPUT_NAMES: dict[ImageInput, str] = {
    "placeholder": "the placeholder's embedding",
    "vectors": "the image's vectors",
}


def describe_input(head: HeadConfig, image_input: ImageInput) -> str:
    """Describe an input with the engines that give it to this kind of head."""
    engines = [engine for engine, given in kind_of(head).image_inputs.items() if given == image_input]
    return f"{_INPUT_NAMES[image_input]} (as in {' and '.join(engines) or 'no engine'})"


def describe_image_training(head: HeadConfig, is_new_head: bool) -> str:
    """Say what a head was trained for. `is_new_head`: its run is on record, and had no starting head."""
    if not (images := head.images):
        known = "was trained on text only" if is_new_head else "records no training on images"
        return (
            f"The head {known}. It drafts for requests with images too, perhaps with fewer drafts accepted."
        )
    since = ", and has been fine-tuned on text only since" if images.text_since else ""
    sentences = [f"The head was trained on images{since}."]
    kind = kind_of(head)
    if kind.image_inputs:
        inputs = " and ".join(describe_input(head, each) for each in images.inputs)
        sentences.append(f"At their positions it was given {inputs}.")
        sentences += [
            f"It was not trained on {describe_input(head, each)}, so fewer drafts may be accepted there."
            for each in kind.served_image_inputs
            if each not in images.inputs
        ]
    else:
        sentences.append("It sees them through the target's states alone, which suits every engine.")
    options = "its default options" if images.options == "{}" else f"the options {images.options}"
    return " ".join([*sentences, f"The image processor had {options}."])
