"""What `check` and the model card say of a head and images."""

from eagle3_mla.model.heads.config import HeadConfig
from eagle3_mla.model.heads.kinds import kind_of
from eagle3_mla.serving_eval.speculation.image_input import describe_input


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
