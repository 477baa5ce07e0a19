"""Checks the settings of `accelerate launch`: some are refused, and the recipe overrides some."""

import importlib.util
import os

from accelerate import DeepSpeedPlugin

from eagle3_mla.errors import UserError, install_hint
from eagle3_mla.launch import Launch, is_on

_ALTERNATIVE = "Launch with ddp.yaml, zero1.yaml, zero2.yaml or fsdp2.yaml from recipes/accelerate/."


def check_launch(launch: Launch) -> None:
    """Refuse what cannot train a head, before any long work."""
    if is_on("ACCELERATE_USE_MEGATRON_LM") or is_on("ACCELERATE_USE_PARALLELISM_CONFIG"):
        raise unsupported("Tensor, context and pipeline parallelism are", "every rank runs the whole head")
    if launch.backend == "fsdp" and os.environ.get("FSDP_VERSION") != "2":
        raise unsupported("FSDP version 1 is", "it flattens the matrices that Muon needs whole")
    if launch.backend == "fsdp" and is_on("FSDP_OFFLOAD_PARAMS"):
        raise unsupported("FSDP's offloading is", "every pack reads all of the head's weights")
    if launch.backend == "deepspeed":
        zero_plugin()


def zero_plugin() -> DeepSpeedPlugin:
    """Return the launcher's DeepSpeed settings, if a head can be trained with them."""
    if importlib.util.find_spec("deepspeed") is None:
        raise UserError(f"DeepSpeed is not installed. {install_hint('deepspeed')}")
    try:
        plugin = DeepSpeedPlugin()
    except ValueError as error:
        raise UserError(f"The launcher's DeepSpeed config cannot be used: {error}") from error
    zero = plugin.deepspeed_config["zero_optimization"]
    if zero.get("stage", 0) not in (1, 2):
        raise unsupported(f"ZeRO stage {zero.get('stage', 0)} is", "only stages 1 and 2 are")
    places = [(zero.get(key) or {}).get("device", "none") for key in ("offload_optimizer", "offload_param")]
    if places != ["none", "none"] or zero.get("cpu_offload"):
        raise unsupported("ZeRO's offloading is", "Muon needs whole matrices on the device")
    return plugin


def unsupported(what_is: str, reason: str) -> UserError:
    return UserError(f"{what_is} not supported: {reason}. {_ALTERNATIVE}")


def overridden_settings() -> list[str]:
    """Return a warning for each launcher setting that a recipe key overrides."""
    decided = (
        ("mixed_precision", "ACCELERATE_MIXED_PRECISION", ("no",), "train.dtype"),
        ("dynamo_backend", "ACCELERATE_DYNAMO_BACKEND", ("no",), "train.compile"),
        ("gradient_clipping", "ACCELERATE_GRADIENT_CLIPPING", ("none", "auto"), "train.max_grad_norm"),
        (
            "gradient_accumulation_steps",
            "ACCELERATE_GRADIENT_ACCUMULATION_STEPS",
            ("1", "auto"),
            "train.batch_labels",
        ),
    )
    return [
        f"The launcher's {name}={os.environ[variable]} has no effect: {key} decides that."
        for name, variable, neutral, key in decided
        if os.environ.get(variable, neutral[0]).lower() not in neutral
    ]
