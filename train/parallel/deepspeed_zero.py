"""DeepSpeed ZeRO-1 and ZeRO-2.

ZeRO hands an optimizer flat slices that cut across matrices, on which Muon is wrong. So DeepSpeed reduces
and partitions the gradients and gathers the weights, while the optimizer's state is partitioned by whole
tensors, in `ShardedOptimizer`.
"""

from typing import Any

import torch
from torch import Tensor, nn

from eagle3_mla.console import warn
from eagle3_mla.train.parallel.ddp import DdpBackend

# Sections of a DeepSpeed config that are dropped, because the recipe has settings of its own for them.
_PRECISION = ("fp16", "bf16", "bfloat16", "amp", "torch_autocast")
_MONITORS = ("wandb", "tensorboard", "comet", "csv_monitor")


class _NoOpOptimizer(torch.optim.Optimizer):
    """An optimizer for DeepSpeed's slices that does nothing: `broadcast_weight` has updated them already."""

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        return None


class ZeroBackend(DdpBackend):
    def _wrap(self) -> nn.Module:
        config = self.ranks.accelerator.state.deepspeed_plugin.deepspeed_config
        _override_config(config)
        self.stage = config["zero_optimization"]["stage"]
        trained = [weight for weight in self.module.parameters() if weight.requires_grad]
        self.slices = _NoOpOptimizer(trained, {"lr": 0.0})
        engine, _ = self.ranks.accelerator.prepare(self.module, self.slices)
        return engine

    def describe(self) -> str:
        ranks = f"{self.ranks.count} ranks" if self.ranks.count > 1 else "1 rank"
        return f"{ranks} under DeepSpeed ZeRO-{self.stage}"

    def compute_gradients(self, *inputs: Any) -> tuple[Tensor, Tensor]:
        # DeepSpeed reduces on a group of its own, which gives up after ten minutes. A rank may be later than
        # that, when it captures for this step, so the ranks first meet where they wait for an hour.
        self.ranks.barrier()
        return super().compute_gradients(*inputs)

    def _backward(self, loss: Tensor) -> None:
        self.model.backward(loss)

    def full_gradient(self, weight: Tensor) -> Tensor | None:
        from deepspeed.utils import safe_get_full_grad

        return safe_get_full_grad(weight)

    def broadcast_weight(self, weight: Tensor, updated: Tensor | None, owner: int) -> None:
        from deepspeed.utils import safe_set_full_fp32_param

        safe_set_full_fp32_param(weight, self.ranks.broadcast(weight.detach(), owner))

    def end_step(self) -> None:
        self.model.step()

    def tensors(self) -> list[Tensor]:
        return [*super().tensors(), *self.slices.param_groups[0]["params"]]


def _override_config(config: dict[str, Any]) -> None:
    from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

    overridden = [key for key in ("optimizer", "scheduler") if config.pop(key, None)]
    overridden += [key for key in (*_PRECISION, *_MONITORS) if config.pop(key, {}).get("enabled") is True]
    if overridden:
        warn(f"The recipe's train section replaces these of the DeepSpeed config: {', '.join(overridden)}.")
    config.update(train_batch_size="auto", train_micro_batch_size_per_gpu=1)
    config.update(gradient_accumulation_steps=1, gradient_clipping=0.0)
    zero = config["zero_optimization"]
    for key in [key for key, value in zero.items() if value == "auto"]:
        del zero[key]  # accelerate can work these out for a transformers model only
    # The loop checks the gradients. Checking again would make the host wait for the device.
    config["bf16"] = {"enabled": False, "check_grad_overflow": False}
    if "compute_grad_norm" in DeepSpeedZeroConfig.model_fields:
        zero["compute_grad_norm"] = False
