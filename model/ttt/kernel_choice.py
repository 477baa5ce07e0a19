"""The operations that choose the attention of a TTT step, and their trials."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from eagle3_mla.errors import UserError, install_hint
from eagle3_mla.model.kernels.choice.chooser import choose
from eagle3_mla.model.kernels.choice.operation import (
    TRITON,
    NotApplicable,
    Operation,
    RandomInputs,
    Trial,
    with_gradients,
)
from eagle3_mla.model.kernels.mergeable_attention import (
    CpuFlashKernel,
    CudaEfficientKernel,
    CudaFlashKernel,
    Kernel,
    MatmulKernel,
    favor_own_keys,
)
from eagle3_mla.model.kernels.varlen_attention import CudnnVarlen, FlashAttn4Varlen, FlashAttnVarlen
from eagle3_mla.model.layers.mla import MLAShape
from eagle3_mla.model.ttt.attention import (
    DistractorKeys,
    FusedAttention,
    Keys,
    PackAttention,
    PerRangeAttention,
    VarlenAttention,
    Viewers,
)
from eagle3_mla.model.ttt.pack import Pack, RowRange

Version = Callable[[Sequence[RowRange], torch.device], PackAttention]

# The samples of a trial, each as its untrained and trained stretches in turns, in 64ths of the trial's rows.
# Which version is fastest depends on the kind of pack, so each kind has a trial.
_TRIALS = {
    "chats": ((0, 1), (3, 5), (2, 7, 3, 4), (6, 9), (1, 2), (5, 6), (9, 14), (4, 8, 2, 8)),
    "long prompts": ((0, 1), (60, 5, 20, 6), (100, 12)),
    "uneven": ((20, 30), *((0, 1),) * 32),
}
# For PyTorch's own kernels, at 76 rows. The last reply and its prompt each take more than one tile of 128.
_KERNEL_TRIAL = ((0, 1), (2, 7, 3, 4), (120, 130))
_LONG_FROM = 3  # tokens for each trained row
_TOLERANCE = {4: 1e-3, 2: 3e-2}


def choose_attention(setting: str, shape: MLAShape, pack: Pack, like: Tensor) -> Version:
    """Return the version of TTT attention that is to run.

    `setting` is `train.attention`. `like` has the device and the compute type.
    """
    if setting == "matmul":
        return using(PYTORCH_ATTENTION.plain)
    if setting == "torch":
        return TTT_ATTENTION.plain
    if setting == "flash_attn":
        try:
            FlashAttnVarlen.require()
        except NotApplicable:
            hint = install_hint("flash")
            raise UserError(
                f"train.attention is flash_attn, but flash-attn is not installed. {hint}"
            ) from None
    return choose(
        TTT_ATTENTION,
        like,
        forced=None if setting == "auto" else setting,
        heads=shape.heads,
        key=shape.key_width,
        value=shape.value_width,
        steps=len(pack.weights),
        pack=_kind_of(pack),
    )


def _kind_of(pack: Pack) -> str:
    """Return the name of the pack's trial. cuDNN cannot take an uneven pack, and refuses its trial too."""
    if not CudnnVarlen.backward_fits([sample.count for sample in pack.samples]):
        return "uneven"
    return "long prompts" if len(pack.positions) > _LONG_FROM * len(pack.rows) else "chats"


def check_attention_setting(setting: str, device: torch.device, dtype: torch.dtype) -> None:
    if setting == "flash_attn" and (device.type != "cuda" or dtype == torch.float32):
        raise UserError("train.attention is flash_attn, which needs a GPU and bfloat16. Set it to auto.")


def using(kernel: Kernel) -> Version:
    """Return the plain version, fixed to one kernel."""
    return partial(PerRangeAttention, lambda like, **widths: kernel)


def _kernel_trial(rand: RandomInputs, key: int, value: int) -> Trial:
    """Run the plain version on a kernel. Matrix products, which are the reference, get float32 inputs."""

    def run(kernel: Kernel) -> Sequence[Tensor]:
        if not kernel.supports(rand.device, rand.dtype):
            raise NotApplicable("it is for another device or type")
        dtype = torch.float32 if kernel is PYTORCH_ATTENTION.plain else rand.dtype
        inputs = RandomInputs(rand.device, dtype, 76, rand.generator.initial_seed())
        return _pack_trial(inputs, 2, key, value, 2, _KERNEL_TRIAL)(using(kernel))

    return run


def _trial(rand: RandomInputs, heads: int, key: int, value: int, steps: int, pack: str) -> Trial:
    return _pack_trial(rand, heads, key, value, steps, _TRIALS[pack])


def _pack_trial(
    rand: RandomInputs, heads: int, key: int, value: int, steps: int, samples: Sequence[Sequence[int]]
) -> Trial:
    """Run every TTT step of a pack, forward and backward. Every other one has distractors."""
    ranges = []
    tokens = 0
    for stretches in samples:
        start = tokens
        for untrained, trained in zip(stretches[::2], stretches[1::2], strict=True):
            ranges.append(
                RowRange(start, tokens + untrained * rand.rows // 64, 1 + trained * rand.rows // 66)
            )
            tokens = ranges[-1].start + ranges[-1].count
    rows = sum(part.count for part in ranges)
    sizes = [(rows, key), (tokens, key), (tokens, value), *[(rows, key), (rows, value)] * (steps - 1)]
    inputs = [rand(count, heads, width, grad=True) for count, width in sizes]
    q, k, v, *own = inputs
    favor_own_keys(q, own)
    grad = rand(rows, heads, value)
    far_k, far_v = (rand(1 + rand.rows // 8, heads, width, grad=True) for width in (key, value))
    viewers = Viewers.of(np.arange(rows) * 4 // rows % 2 == 1, len(far_k), rand.device)
    distractors = DistractorKeys(Keys(far_k, far_v, far_k[:, 0, :0]), viewers, copies=3.0)

    def run(version: Version) -> list[Tensor]:
        attention = version(ranges, rand.device)
        keys, values = attention.padded(k, v)
        outputs = [
            attention(q, keys, values, own[: 2 * step], key**-0.5, value, None if step % 2 else distractors)
            for step in range(steps)
        ]
        return with_gradients(outputs, [*inputs, far_k, far_v], [grad] * steps)

    return run


PYTORCH_ATTENTION: Operation[Kernel] = Operation(
    "PyTorch's attention",
    MatmulKernel(),
    {"flash": CudaFlashKernel, "efficient": CudaEfficientKernel, "cpu_flash": CpuFlashKernel},
    _kernel_trial,
    _TOLERANCE,
    ranked=True,
)
_best_kernel = partial(choose, PYTORCH_ATTENTION)
TTT_ATTENTION: Operation[Version] = Operation(
    "TTT attention",
    partial(PerRangeAttention, _best_kernel),
    {
        TRITON: lambda: partial(FusedAttention, 128),
        "triton_small_tiles": lambda: partial(FusedAttention, 64),
        "flash_attn": lambda: partial(VarlenAttention, _best_kernel, FlashAttnVarlen.require()),
        "flash_attn_4": lambda: partial(VarlenAttention, _best_kernel, FlashAttn4Varlen.require()),
        "cudnn": lambda: partial(VarlenAttention, _best_kernel, CudnnVarlen.require()),
    },
    _trial,
    _TOLERANCE,
)
