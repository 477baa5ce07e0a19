"""Which capture back ends take a target's images. It needs no torch, so that a run is refused early."""

from eagle3_mla.errors import UserError
from eagle3_mla.model.storage import kimi_k3
from eagle3_mla.model.storage.config_json import config_json
from eagle3_mla.model.storage.model_files import ModelFiles

_OR_DROP = "or leave out the rows that have images, with data.images=drop"


def require_image_backend(backend: str, target: ModelFiles) -> None:
    """Refuse a `capture.backend` that could not capture the images that the data has."""
    if backend != "vllm" and config_json(target).get("model_type") == kimi_k3.TYPE:
        raise UserError(
            f"The data has images, and the vision tower of {target.name} (Kimi-K3) is not in transformers. "
            f"Capture them from a server, with capture.backend=vllm, {_OR_DROP}."
        )
    if backend == "sglang":
        raise UserError(
            f"The data has images, and capture.backend=sglang sends none. Use vllm or auto, {_OR_DROP}."
        )
