"""Patches with which vLLM's CPU build loads Kimi's and Mistral's towers. A server's `sitecustomize`."""

import sys
from unittest.mock import MagicMock

from llvmlite.binding import ffi

_lookup = type(ffi.lib).__getattr__


def _refuse_dunders(library, name):
    if name.startswith("__"):
        raise AttributeError(name)
    return _lookup(library, name)


# Kimi's image processor imports numba. Its library object answers to any name, `__dict__` included, and that
# breaks the scan with which vLLM puts its CPU kernels in place of Triton's.
type(ffi.lib).__getattr__ = _refuse_dunders
# vLLM's Pixtral imports this module, which needs torchvision, for a format other than Mistral's own.
sys.modules["transformers.models.pixtral.image_processing_pixtral"] = MagicMock(
    **{"_num_image_tokens.side_effect": RuntimeError("torchvision is not installed")}
)
