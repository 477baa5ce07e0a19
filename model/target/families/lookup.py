"""The family of a model type, and of a config."""

from eagle3_mla.model.storage import kimi_k3, mistral
from eagle3_mla.model.target.config import TargetConfig
from eagle3_mla.model.target.families.kimi_k3 import KimiK3
from eagle3_mla.model.target.families.standard import Family


class Mistral(Family):
    """DeepSeek's layers, under the tensor names of Mistral's own format."""

    plain_name = staticmethod(mistral.plain_name)
    native_name = staticmethod(mistral.native_name)


_FAMILIES: dict[str, type[Family]] = {kimi_k3.TYPE: KimiK3, mistral.TYPE: Mistral}


def family_class(model_type: str) -> type[Family]:
    """Return the family that says how the config and the tensors' names are read."""
    return _FAMILIES.get(model_type, Family)


def family_of(config: TargetConfig) -> Family:
    """Return the config's family.

    A Kimi-K3 whose own settings were refused cannot run here, and is sized as a DeepSeek model.
    """
    family = family_class(config.model_type)
    return Family(config) if family is KimiK3 and not config.k3 else family(config)
