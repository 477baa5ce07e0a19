"""The indexing around each GPU kernel, on the CPU, against stand-ins that keep the kernel's contract.

For PyTorch's kernels the real operator runs on the meta device, which checks the arguments against its
schema and gives the shapes of its results.
"""

import sys
from types import SimpleNamespace

import pytest
import torch

from eagle3_mla.errors import UserError
from eagle3_mla.model.kernels import mergeable_attention as attention_kernels
from eagle3_mla.model.kernels.mergeable_attention import (
    CpuFlashKernel,
    CudaEfficientKernel,
    CudaFlashKernel,
    FlashAttnKernel,
    MatmulKernel,
)
from eagle3_mla.model.layers.mla import MLAShape
from eagle3_mla.model.ttt import attention as ttt_attention
from eagle3_mla.model.ttt.kernel_choice import choose_kernel, kernel_error
from eagle3_mla.model.ttt.pack import RowRange

CPU = torch.device("cpu")
SHAPES = [MLAShape(2, 16, 16, 128, 64, 128), MLAShape(2, 16, 16, 16, 8, 32)]


def scores(q, k, causal, scale):
    """Tensors are [batch, heads, tokens, width]."""
    assert q.stride(-1) == k.stride(-1) == 1
    assert not causal or q.shape[2] == k.shape[2], "kernels align an oblong mask in different ways"
    found = q @ k.mT * scale
    return found.masked_fill(torch.ones_like(found).triu(1).bool(), -torch.inf) if causal else found


def forward(q, k, v, causal, scale):
    found = scores(q, k, causal, scale)
    return found.softmax(-1) @ v, found.logsumexp(-1)


def backward(grad, q, k, v, out, lse, causal, scale):
    """As every flash backward pass: the weights come from the `lse` given, and their mean from `out`."""
    weights = (scores(q, k, causal, scale) - lse[..., None]).exp()
    grad_scores = weights * (grad @ v.mT - (grad * out).sum(-1, keepdim=True)) * scale
    return grad_scores @ k, grad_scores.mT @ q, weights.mT @ grad


def on_meta(name, *args, **kwargs):
    return getattr(torch.ops.aten, name)(*(a.to("meta") if torch.is_tensor(a) else a for a in args), **kwargs)


class AtenStandIn:
    def _scaled_dot_product_flash_attention(self, *args, scale):
        q, k, v, _, causal = args
        assert q.shape[-1] == v.shape[-1] <= 256 and q.shape[-1] % 8 == 0
        real, (out, lse) = (
            on_meta("_scaled_dot_product_flash_attention", *args),
            forward(q, k, v, causal, scale),
        )
        assert (out.shape, lse.shape) == (real[0].shape, real[1].shape)
        return out, lse, *real[2:]

    def _scaled_dot_product_flash_attention_backward(self, *args, scale):
        on_meta("_scaled_dot_product_flash_attention_backward", *args)
        grad, q, k, v, out, lse, _, _, max_q, max_k, dropout, causal, *_ = args
        assert lse.is_contiguous() and (max_q, max_k, dropout) == (q.shape[2], k.shape[2], 0)
        return backward(grad, q, k, v, out, lse, causal, scale)

    def _scaled_dot_product_efficient_attention(self, *args, scale):
        q, k, v, _, _, _, causal = args
        real, (out, lse) = (
            on_meta("_scaled_dot_product_efficient_attention", *args),
            forward(q, k, v, causal, scale),
        )
        padded = torch.full(real[1].shape, torch.nan)
        padded[..., : q.shape[2]] = lse
        return out, padded, *real[2:]

    def _scaled_dot_product_efficient_attention_backward(self, *args, scale):
        on_meta("_scaled_dot_product_efficient_attention_backward", *args)
        grad, q, k, v, _, out, lse, _, _, _, _, causal = args
        assert lse.is_contiguous()
        assert lse.shape == on_meta("_scaled_dot_product_efficient_attention", q, k, v, None, True)[1].shape
        return *backward(grad, q, k, v, out, lse[..., : q.shape[2]], causal, scale), None


class FlashAttnStandIn:
    """From 2.7 on: tensors are [batch, tokens, heads, width], and the lse [batch, heads, tokens]."""

    def _flash_attn_forward(
        self,
        q,
        k,
        v,
        dropout_p,
        softmax_scale,
        causal,
        window_size_left,
        window_size_right,
        softcap,
        alibi_slopes,
        return_softmax,
    ):
        assert k.shape == v.shape and (window_size_left, window_size_right, softcap, dropout_p) == (
            -1,
            -1,
            0,
            0,
        )
        out, lse = forward(*(tensor.transpose(1, 2) for tensor in (q, k, v)), causal, softmax_scale)
        return out.transpose(1, 2), lse, None, None

    def _flash_attn_backward(
        self,
        dout,
        q,
        k,
        v,
        out,
        softmax_lse,
        dq,
        dk,
        dv,
        dropout_p,
        softmax_scale,
        causal,
        window_size_left,
        window_size_right,
        softcap,
        alibi_slopes,
        deterministic,
        rng_state=None,
    ):
        assert softmax_lse.is_contiguous()
        inputs = (tensor.transpose(1, 2) for tensor in (dout, q, k, v, out))
        for into, grad in zip(
            (dq, dk, dv), backward(*inputs, softmax_lse, causal, softmax_scale), strict=True
        ):
            into.copy_(grad.transpose(1, 2))


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("kernel", [CudaFlashKernel, CudaEfficientKernel, FlashAttnKernel])
def test_each_gpu_kernel_is_called_as_its_contract_says(monkeypatch, kernel, shape):
    monkeypatch.setattr(attention_kernels, "aten", AtenStandIn())
    monkeypatch.setitem(sys.modules, "flash_attn", SimpleNamespace(flash_attn_interface=FlashAttnStandIn()))
    assert kernel_error(kernel(), shape, CPU, torch.float32) < 1e-5


def test_the_hand_written_backward_pass_matches_finite_differences(monkeypatch):
    monkeypatch.setattr(MatmulKernel, "block", 2)
    runs, generator = (
        [RowRange(0, 2, 3), RowRange(0, 7, 1), RowRange(8, 8, 2)],
        torch.Generator().manual_seed(0),
    )
    sizes = [(6, 3), (10, 3), (10, 2), (6, 3), (6, 2), (6, 3), (6, 2)]
    inputs = [torch.randn(n, 2, width, generator=generator).double().requires_grad_() for n, width in sizes]

    def attend(q, k, v, *own):
        return ttt_attention.ttt_attention(MatmulKernel(), runs, 0.7, q, (k, v), [own[:2], own[2:]], 2)

    assert torch.autograd.gradcheck(attend, inputs, fast_mode=True)


def test_a_kernel_that_computes_something_else_is_replaced_loudly(monkeypatch, capsys):
    assert isinstance(choose_kernel("auto", SHAPES[0], CPU, torch.float32), CpuFlashKernel)
    real = CpuFlashKernel.forward
    monkeypatch.setattr(
        CpuFlashKernel, "forward", lambda self, q, k, v, _, scale: real(self, q, k, v, False, scale)
    )
    assert isinstance(choose_kernel("auto", SHAPES[0], CPU, torch.float32), MatmulKernel)
    assert "differs from plain attention" in capsys.readouterr().err


def test_flash_attn_on_a_cpu_is_refused():
    with pytest.raises(UserError, match="needs a GPU"):
        choose_kernel("flash_attn", SHAPES[0], CPU, torch.bfloat16)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kernel", "dtype"),
    [
        (CudaFlashKernel, torch.bfloat16),
        (CudaEfficientKernel, torch.float32),
        (FlashAttnKernel, torch.bfloat16),
    ],
)
def test_the_real_kernels_at_kimis_widths(kernel, dtype):
    if kernel is FlashAttnKernel:
        pytest.importorskip("flash_attn")
    assert kernel_error(kernel(), SHAPES[0], torch.device("cuda"), dtype) < 0.02
