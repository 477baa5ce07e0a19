"""The process group, and the few exchanges that training needs. With one process they do nothing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.utils import (
    DistributedDataParallelKwargs,
    InitProcessGroupKwargs,
    gather_object,
    patch_environment,
)
from torch import Tensor

from eagle3_mla.console import warn
from eagle3_mla.errors import UserError
from eagle3_mla.launch import Launch
from eagle3_mla.train.parallel.launcher_settings import overridden_settings, zero_plugin

Result = TypeVar("Result")
_TIMEOUT = timedelta(hours=1)  # the longest wait in a collective is for a checkpoint to be written
# Groups are kept to the end of the process. If DDP dropped the last reference to one, it would join gloo's
# threads while holding the GIL, which they need in order to finish: a deadlock after the last step.
_keep_alive: list[object] = []


class Ranks:
    def __init__(self, accelerator: Accelerator) -> None:
        self.accelerator = accelerator
        self.rank: int = accelerator.process_index
        self.count: int = accelerator.num_processes
        self.device: torch.device = accelerator.device

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Sum the tensor over all ranks, in place."""
        if self.count > 1:
            dist.all_reduce(tensor)
        return tensor

    def barrier(self) -> None:
        """Wait until every rank is here, for up to an hour."""
        if self.count > 1:
            dist.barrier()

    def broadcast(self, tensor: Tensor, source: int) -> Tensor:
        """Overwrite the tensor with that of rank `source`."""
        if self.count > 1:
            dist.broadcast(tensor, source)
        return tensor

    def gather(self, value: Result) -> list[Result]:
        """Return all ranks' values, in rank order, on every rank. They are pickled, so keep them small."""
        return gather_object([value]) if self.count > 1 else [value]

    def on_first(self, work: Callable[[], Result]) -> Result:
        """Run `work` on the first rank. All ranks get its result, or raise its `UserError`.

        The others wait in a collective, which times out. Longer work needs `first_rank.on_first_rank`.
        """
        if self.count == 1:
            return work()
        result: Any = None
        if self.rank == 0:
            try:
                result = work()
            except UserError as error:
                result = error
        result = self.gather(result)[0]
        if isinstance(result, UserError):
            raise result
        return result


@contextmanager
def join_ranks(launch: Launch) -> Iterator[Ranks]:
    for sentence in overridden_settings():
        warn(sentence)
    on_cpu = not torch.cuda.is_available() or launch.cpu_only
    options: dict[str, Any] = {"cpu": on_cpu}
    group = InitProcessGroupKwargs(timeout=_TIMEOUT)
    if launch.backend == "deepspeed":
        options = {"deepspeed_plugin": zero_plugin()}
    if on_cpu:
        group.backend = None if launch.local_rank is None else "gloo"
    # The buffers are the target's frozen tensors, which every rank has read for itself.
    replicas = DistributedDataParallelKwargs(broadcast_buffers=False, gradient_as_bucket_view=True)
    # The launcher's FSDP switch is hidden, because `FsdpBackend` shards the head without accelerate. If
    # transformers saw the switch, it would load the target of a later capture on the first rank only.
    with patch_environment(ACCELERATE_USE_FSDP="false", ACCELERATE_DYNAMO_BACKEND="no"):
        accelerator = Accelerator(mixed_precision="no", kwargs_handlers=[group, replicas], **options)
        _keep_alive.append(dist.group.WORLD)
        try:
            yield Ranks(accelerator)
        except BaseException:
            if on_cpu:  # NCCL would wait for ranks that are still in a collective
                accelerator.end_training()
            raise
        if on_cpu and accelerator.num_processes > 1:
            _drain_gloo()
        accelerator.end_training()


def _drain_gloo() -> None:
    """Wait until gloo's threads have freed their collectives.

    A thread of gloo takes the GIL to free a collective, and aborts the process if Python is exiting.
    So the last collective is a barrier that is never freed. The wait for it lets the earlier ones go.
    """
    barrier = dist.barrier(async_op=True)
    barrier.wait()
    _keep_alive.append(barrier)
