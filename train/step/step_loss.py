"""All packs of an optimizer step as one forward pass, which is what a parallel back end wraps.

Inside it each pack runs forward and backward on working weights. They share the real weights' memory, but no
back end has a hook on them. The one outer backward pass then hands the summed gradients to the real weights.
So weights are gathered and cast once, and gradients are exchanged once, however many packs a rank has.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from eagle3_mla.model.kernels.linear import keep_compute_copy
from eagle3_mla.model.layers.experts import RoutedExperts
from eagle3_mla.model.layers.linear import Linear
from eagle3_mla.model.ttt.pack import Pack
from eagle3_mla.train.step.chunked_loss import STATISTICS
from eagle3_mla.train.step.pack_loss import PackLoss

AnyPack = TypeVar("AnyPack", bound=Pack)


class StepLoss(nn.Module):
    """The loss of a whole optimizer step.

    The gradients are multiplied by `ranks`: every back end averages them, and the step's loss is a sum.
    """

    def __init__(self, pack_loss: PackLoss, ranks: int = 1) -> None:
        super().__init__()
        self.pack_loss = pack_loss
        self.ranks = ranks

    def forward(self, packs: Iterable[Pack], scales: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
        """Return `PackLoss` summed over the `packs`, of which a rank may have none.

        `others` are the remaining arguments of `PackLoss.forward`. Earlier gradients are replaced.
        """
        loss = scales.new_zeros(())
        sums = scales.new_zeros(len(STATISTICS), len(scales))
        with _working_weights(self.pack_loss, self.pack_loss.dtype) as trained:
            for pack in packs:
                pack_loss, pack_sums = self.pack_loss(pack, scales, *others)
                (pack_loss * self.ranks).backward()
                self.pack_loss.drafting_pass.shared.after_backward(pack)
                loss = loss + pack_loss.detach()
                sums = sums + pack_sums
        gradients = [working.grad for working in trained.values()]
        for working in trained.values():  # autograd copies a gradient that anything else still holds
            working.grad = None
        return _WithGradients.apply(loss, gradients, *trained), sums


def copied_to(
    device: torch.device, packs: Iterable[AnyPack], stream: torch.cuda.Stream | None
) -> Iterator[AnyPack]:
    """Yield the packs on the device.

    On a GPU the host runs ahead, so on a `stream` of its own each copy overlaps the work before it.
    """
    for pack in packs:
        if stream is None:
            yield pack.to(device)
            continue
        with torch.cuda.stream(stream):
            pack = pack.to(device)
        working = torch.cuda.current_stream(device)
        working.wait_stream(stream)
        for tensor in pack.tensors.values():  # their memory must outlive the kernels that read it
            tensor.record_stream(working)
        yield pack


@contextmanager
def _working_weights(model: nn.Module, dtype: torch.dtype) -> Iterator[dict[Tensor, Tensor]]:
    """Yield the working weight of each trained one. Matrices that products read get a copy in `dtype`."""
    places = [
        (module, *item) for module in model.modules() for item in module.named_parameters(recurse=False)
    ]
    trained: dict[Tensor, Tensor] = {}
    try:
        for module, name, weight in places:
            working = nn.Parameter(weight.detach(), weight.requires_grad)
            if weight.requires_grad:
                # Under DDP a weight keeps its gradient between steps, as a view of a bucket.
                working.grad = torch.zeros_like(working) if weight.grad is None else weight.grad.zero_()
                weight.grad = None
                trained[weight] = working
            if dtype != weight.dtype and isinstance(module, Linear | RoutedExperts):
                keep_compute_copy(working, dtype)
            setattr(module, name, working)
        yield trained
    finally:
        for module, name, weight in places:
            setattr(module, name, weight)


class _WithGradients(torch.autograd.Function):
    """A function that makes a `loss` depend on `weights` whose `gradients` are already known.

    Call `backward` on that loss itself. A factor on it would be ignored, which saves a pass over all weights.
    """

    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: list[Tensor], *weights: Tensor) -> Tensor:
        ctx.gradients = gradients
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        gradients = ctx.gradients
        ctx.gradients = None
        return None, None, *gradients
