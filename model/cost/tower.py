"""The arithmetic of a vision tower, from its config alone."""

import math

from torch import nn

from eagle3_mla.model.vision.encoders import Encoder


def tower_parameters(part: nn.Module) -> int:
    return sum(tensor.numel() for tensor in part.parameters())


def flops_per_vector(encoder: Encoder, image_vectors: float) -> float:
    """Return the operations for one vector of an image that has this many.

    Each patch attends to all of its image, or of its tile where the tower has a fixed size.
    """
    sizes = encoder.tower.config
    patches = encoder.merge**2
    keys = min(image_vectors * patches, (getattr(sizes, "image_size", math.inf) / sizes.patch_size) ** 2)
    attention = 2 * keys * sizes.hidden_size * sizes.num_hidden_layers
    return float(
        2 * (patches * (tower_parameters(encoder.tower) + attention) + tower_parameters(encoder.projector))
    )
