"""Keeping a kernel from passing its trial on right answers that an earlier call left in freed memory.

An allocator hands freed blocks out again as they are, so a kernel that writes nothing could return them.
"""

import zlib
from collections import Counter
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
_ALLOCATIONS = {
    aten.empty,
    aten.empty_like,
    aten.empty_permuted,
    aten.empty_strided,
    aten.new_empty,
    aten.new_empty_strided,
}
_trials: Counter[str] = Counter()


class PoisonedMemory(TorchDispatchMode):
    """A dispatch mode that fills uninitialized memory.

    In this thread, every `empty` tensor has all bits set: NaN in a floating type, and -1 in an integer.
    """

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled in a trial, and importing Dynamo takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket in _ALLOCATIONS:
            result.untyped_storage().fill_(255)
        return result


def unused_seed(trial: str) -> int:
    """Return a seed for inputs whose right answer this process has never computed.

    That protects the results which a library allocates in C++, out of `PoisonedMemory`'s sight, provided that
    the candidate runs before its reference. All ranks get the same seeds.
    """
    _trials[trial] += 1
    return zlib.crc32(f"{trial} {_trials[trial]}".encode())
