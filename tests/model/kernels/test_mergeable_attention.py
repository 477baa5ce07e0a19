"""The indexing around each GPU kernel, on the CPU, against stand-ins that keep the kernel's contract.

For PyTorch's kernels the real operator runs on the meta device, which checks the arguments against its
schema and gives the shapes of its results.
"""

import ast
import importlib.metadata
import inspect
import itertools
import sys
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from eagle3_mla.data.batches.packing import build_pack
from eagle3_mla.data.batches.spans import Span
from eagle3_mla.errors import UserError
from eagle3_mla.model.kernels import mergeable_attention, varlen_attention
from eagle3_mla.model.kernels.attention import PACKED_ATTENTION
from eagle3_mla.model.kernels.choice.chooser import use_kernels
from eagle3_mla.model.kernels.choice.comparison import run_trials
from eagle3_mla.model.kernels.choice.operation import Case, NotApplicable
from eagle3_mla.model.kernels.mergeable_attention import (
    CudaEfficientKernel,
    CudaFlashKernel,
    MatmulKernel,
)
from eagle3_mla.model.kernels.varlen_attention import FlashAttn4Varlen
from eagle3_mla.model.layers.mla import MLAShape
from eagle3_mla.model.ttt.kernel_choice import TTT_ATTENTION, check_attention_setting, choose_attention, using
from eagle3_mla.model.ttt.pack import RowRange
from tests.fixtures.kernel_comparison import assert_agrees
from tests.fixtures.random_heads import random_features

CPU = torch.device("cpu")
SHAPE, WIDTHS = MLAShape(2, 16, 16, 128, 64, 128), [(192, 128), (24, 32)]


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
    def __getattr__(self, name):
        return getattr(torch.ops.aten, name)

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


def sequences(q_starts, k_starts, longest):
    """The query and key slices of each sequence of a varlen call."""
    assert q_starts.dtype == k_starts.dtype == torch.int32
    assert all(
        0 < min(starts.diff()) <= max(starts.diff()) <= n
        for starts, n in zip((q_starts, k_starts), longest, strict=True)
    )
    return zip(
        *(itertools.starmap(slice, itertools.pairwise(s.tolist())) for s in (q_starts, k_starts)), strict=True
    )


def varlen_scores(q, k, scale, bottom_right):
    found = torch.einsum("qhd,khd->hqk", q, k.repeat_interleave(q.shape[1] // k.shape[1], 1)) * scale
    hidden = torch.ones_like(found).triu(1 + (len(k) - len(q)) * bottom_right).bool()
    return found.masked_fill(hidden, -torch.inf)


def varlen_forward(q, k, v, slices, scale, bottom_right):
    """The lse is [heads, tokens]."""
    out, lse = q.new_full((*q.shape[:2], v.shape[2]), torch.nan), q.new_full(q.shape[:2], torch.nan).T
    for rows, keys in slices:
        found = varlen_scores(q[rows], k[keys], scale, bottom_right)
        values = v[keys].repeat_interleave(q.shape[1] // v.shape[1], 1)
        out[rows], lse[:, rows] = torch.einsum("hqk,khd->qhd", found.softmax(-1), values), found.logsumexp(-1)
    return out, lse


def varlen_backward(grad, q, k, v, out, lse, slices, scale, bottom_right):
    grads = [torch.full_like(tensor, torch.nan) for tensor in (q, k, v)]
    for rows, keys in slices:
        weights = (varlen_scores(q[rows], k[keys], scale, bottom_right) - lse[:, rows, None]).exp()
        delta = (grad[rows] * out[rows]).sum(-1).T[..., None]
        of_scores = weights * (torch.einsum("qhd,khd->hqk", grad[rows], v[keys]) - delta) * scale
        grads[0][rows] = torch.einsum("hqk,khd->qhd", of_scores, k[keys])
        grads[1][keys] = torch.einsum("hqk,qhd->khd", of_scores, q[rows])
        grads[2][keys] = torch.einsum("hqk,qhd->khd", weights, grad[rows])
    return grads


class FlashAttnStandIn:
    """From 2.7 on. Its causal mask is aligned to the bottom right, and keys and values have one width."""

    def _flash_attn_varlen_forward(
        self, q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p, softmax_scale,
        causal, window_size_left=-1, window_size_right=-1, softcap=0.0, alibi_slopes=None,
    ):  # fmt: skip
        assert k.shape == v.shape and causal and (window_size_left, window_size_right) == (-1, -1)
        assert not (dropout_p or softcap or alibi_slopes)
        slices = sequences(cu_seqlens_q, cu_seqlens_k, (max_seqlen_q, max_seqlen_k))
        return *varlen_forward(q, k, v, slices, softmax_scale, True), None, None

    def _flash_attn_varlen_backward(
        self, dout, q, k, v, out, softmax_lse, dq, dk, dv, cu_seqlens_q, cu_seqlens_k, max_seqlen_q,
        max_seqlen_k, dropout_p, softmax_scale, causal, window_size_left, window_size_right, softcap,
        alibi_slopes, deterministic,
    ):  # fmt: skip
        assert softmax_lse.is_contiguous() and causal
        slices = sequences(cu_seqlens_q, cu_seqlens_k, (max_seqlen_q, max_seqlen_k))
        grads = varlen_backward(dout, q, k, v, out, softmax_lse, slices, softmax_scale, True)
        for into, grad in zip((dq, dk, dv), grads, strict=True):
            into.copy_(grad)


class FlashAttn4StandIn:
    """As 4.0.0b43: a bottom-right causal mask, values of their own width, and an lse of [heads, queries].

    Its functions have the real ones' leading parameters, and of their dozens of others those that we use.
    """

    @staticmethod
    def _flash_attn_fwd(
        q, k, v, *, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale, causal, return_lse
    ):
        assert causal and return_lse and q.shape[2] == k.shape[2] and k.shape[:2] == v.shape[:2]
        assert type(max_seqlen_q) is type(max_seqlen_k) is int  # a tensor would count as no bound
        slices = sequences(cu_seqlens_q, cu_seqlens_k, (max_seqlen_q, max_seqlen_k))
        return *varlen_forward(q, k, v, slices, softmax_scale, True), None, None, None

    @staticmethod
    def _flash_attn_bwd(
        q, k, v, out, dout, lse, *, softmax_scale, causal, cu_seqlens_q, cu_seqlens_k, max_seqlen_q,
        max_seqlen_k,
    ):  # fmt: skip
        assert causal and out.shape == dout.shape == (*q.shape[:2], v.shape[2])
        assert lse.shape == (q.shape[1], len(q)) and lse.dtype == torch.float32
        slices = sequences(cu_seqlens_q, cu_seqlens_k, (max_seqlen_q, max_seqlen_k))
        return tuple(varlen_backward(dout, q, k, v, out, lse, slices, softmax_scale, True))


def install(monkeypatch, *packages):
    """Only these distributions seem installed."""

    def version(name):
        if name not in packages:
            raise importlib.metadata.PackageNotFoundError(name)
        return "1"

    monkeypatch.setattr(importlib.metadata, "version", version)


def pretend_torch(monkeypatch, version):
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion(version))


def assert_kernel_agrees(kernel, dtype, device, key, value, within):
    """One of PyTorch's kernels against matrix products, as the plain version calls them."""
    candidates = {"kernel": lambda: using(kernel)}
    operation = replace(TTT_ATTENTION, plain=using(MatmulKernel()), candidates=candidates)
    widths = {"heads": 2, "key": key, "value": value, "steps": 2, "pack": "chats"}
    assert_agrees(operation, dtype, 76, "kernel", within, device, **widths)


class CudnnStandIn:
    """Takes its arguments by the real operators' schemas. Its causal mask is aligned to the top left."""

    def __init__(self, lse_by_token):
        self.lse_by_token, self.shapes = lse_by_token, set()

    def _named(self, name, args):
        schema = getattr(torch.ops.aten, name).default._schema
        given = SimpleNamespace(**dict(zip((a.name for a in schema.arguments[:-1]), args, strict=True)))
        assert given.is_causal is True and not given.dropout_p and given.attn_bias is None
        self.shapes.add((len(given.query), len(given.cum_seq_q), given.max_q))
        return given, sequences(given.cum_seq_q, given.cum_seq_k, (given.max_q, given.max_k))

    def _cudnn_attention_forward(self, *args, scale):
        a, slices = self._named("_cudnn_attention_forward", args)
        assert a.compute_log_sumexp
        out, lse = varlen_forward(a.query, a.key, a.value, slices, scale, False)
        return out, lse.T[..., None] if self.lse_by_token else lse

    def _cudnn_attention_backward(self, *args, scale):
        a, slices = self._named("_cudnn_attention_backward", args)
        assert a.logsumexp.is_contiguous()
        lse = a.logsumexp[..., 0].T if self.lse_by_token else a.logsumexp
        return varlen_backward(a.grad_out, a.query, a.key, a.value, a.out, lse, slices, scale, False)


@pytest.mark.parametrize(("key", "value"), WIDTHS)
@pytest.mark.parametrize("kernel", [CudaFlashKernel, CudaEfficientKernel])
def test_each_of_pytorchs_kernels_is_called_as_its_contract_says(monkeypatch, kernel, key, value):
    monkeypatch.setattr(mergeable_attention, "aten", AtenStandIn())
    assert_kernel_agrees(kernel(), torch.float32, CPU, key, value, 1e-5)


@pytest.mark.parametrize(("key", "value"), WIDTHS)
@pytest.mark.parametrize(
    ("library", "lse_by_token"),
    [("flash_attn", False), ("flash_attn_4", False), ("cudnn", False), ("cudnn", True)],
)
def test_each_varlen_library_is_called_as_its_contract_says(monkeypatch, library, lse_by_token, key, value):
    package = SimpleNamespace(flash_attn_interface=FlashAttnStandIn(), __spec__=object())
    monkeypatch.setitem(sys.modules, "flash_attn", package)
    monkeypatch.setitem(sys.modules, "flash_attn.cute", SimpleNamespace(interface=FlashAttn4StandIn))
    install(monkeypatch, "flash-attn", "flash-attn-4")
    pretend_torch(monkeypatch, "2.14.0")
    monkeypatch.setattr(varlen_attention, "aten", CudnnStandIn(lse_by_token))
    widths = {"heads": 2, "key": key, "value": value}
    assert_agrees(TTT_ATTENTION, torch.float32, 70, library, device=CPU, **widths, steps=2, pack="chats")
    assert_agrees(PACKED_ATTENTION, torch.float32, 70, library, device=CPU, **widths, key_heads=1)


@pytest.mark.parametrize("name", ["_flash_attn_fwd", "_flash_attn_bwd"])
def test_the_stand_in_for_flash_attn_4_has_the_real_signatures(name):
    """It reads the package's source, so `pip install --no-deps flash-attn-4` is enough."""
    package = next(iter(importlib.metadata.distributions(name="flash-attn-4")), None)
    if package is None:
        pytest.skip("needs flash-attn-4")
    source = ast.parse(package.locate_file("flash_attn/cute/interface.py").read_text())
    real = next(node.args for node in source.body if getattr(node, "name", "") == name)
    names = [argument.arg for argument in real.args]
    ours = inspect.getfullargspec(getattr(FlashAttn4StandIn, name))
    assert ours.args == names[: len(names) - len(real.defaults)]
    assert set(ours.kwonlyargs) <= set(names)


@pytest.mark.parametrize(
    ("generation", "key", "value", "takes"),
    [
        (9, 192, 128, True),
        (10, 192, 128, True),
        (10, 256, 256, True),
        (9, 160, 96, True),
        (10, 160, 96, False),
        (9, 264, 128, False),
        (9, 68, 64, False),
        (8, 64, 64, False),
    ],
)
def test_flash_attn_4_is_skipped_where_it_has_no_kernel(monkeypatch, generation, key, value, takes):
    monkeypatch.setitem(sys.modules, "flash_attn.cute", SimpleNamespace(interface=FlashAttn4StandIn))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (generation, 0))
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    library = FlashAttn4Varlen([1], [1], CPU)
    with nullcontext() if takes else pytest.raises(NotApplicable, match="no kernel"):
        library.padded(*(torch.zeros(1, 1, width, dtype=torch.bfloat16) for width in (key, value)))


@pytest.mark.parametrize(
    ("installed", "absent"), [("flash-attn-4", "flash_attn"), ("flash-attn", "flash_attn_4")]
)
def test_one_version_of_flash_attn_is_not_taken_for_the_other(monkeypatch, installed, absent):
    monkeypatch.setitem(sys.modules, "flash_attn", SimpleNamespace(__spec__=object()))
    install(monkeypatch, installed)
    for operation in (TTT_ATTENTION, PACKED_ATTENTION):
        assert run_trials(Case(operation, CPU, torch.bfloat16, ()), [absent])[absent].kind == "does not apply"


@pytest.mark.parametrize("version", ["2.11.0+cu128", "2.13.1"])
def test_cudnn_is_skipped_where_pytorch_keeps_none_of_its_plans(monkeypatch, version):
    pretend_torch(monkeypatch, version)
    for operation in (TTT_ATTENTION, PACKED_ATTENTION):
        with pytest.raises(NotApplicable, match="plan anew"):
            operation.version("cudnn")


def test_cudnn_meets_few_shapes_however_the_samples_are_cut(monkeypatch):
    monkeypatch.setattr(varlen_attention, "aten", cudnn := CudnnStandIn(False))
    for lengths in ([300, 1, 200, 7], [5, 6, 7, 8, 900], [100] * 7):
        library, x = varlen_attention.CudnnVarlen(lengths, lengths, CPU), torch.zeros(sum(lengths), 1, 2)
        library.forward(x, *library.padded(x, x), 1.0)
    assert len(cudnn.shapes) == 1


@pytest.mark.parametrize("kind", ["chats", "long prompts", "uneven"])
def test_cudnn_refuses_the_trial_of_the_one_kind_of_pack_that_it_cannot_take(monkeypatch, kind):
    def stop(*_):
        raise InterruptedError

    monkeypatch.setattr(varlen_attention.CudnnVarlen, "padded", stop)
    pretend_torch(monkeypatch, "2.14.0")
    widths = {"heads": 1, "key": 8, "value": 8, "steps": 1, "pack": kind}
    run = Case(TTT_ATTENTION, CPU, torch.float32, tuple(widths.items())).trial()
    with pytest.raises(NotApplicable if kind == "uneven" else InterruptedError):
        run(TTT_ATTENTION.version("cudnn"))


def test_the_hand_written_backward_pass_matches_finite_differences(monkeypatch):
    monkeypatch.setattr(MatmulKernel, "block", 2)
    ranges, generator = (
        [RowRange(0, 2, 3), RowRange(0, 7, 1), RowRange(8, 8, 2)],
        torch.Generator().manual_seed(0),
    )
    sizes = [(6, 3), (10, 3), (10, 2), (6, 3), (6, 2), (6, 3), (6, 2)]
    inputs = [torch.randn(n, 2, width, generator=generator).double().requires_grad_() for n, width in sizes]

    def attend(q, k, v, *own):
        return using(MatmulKernel())(ranges, CPU)(q, k, v, own, 0.7, 2)

    assert torch.autograd.gradcheck(attend, inputs, fast_mode=True)


def test_train_attention_forces_flash_attn_and_says_how_to_install_it(monkeypatch):
    install(monkeypatch)
    pack = build_pack(random_features(["..xxxx"]), [Span(0, 0, 3)], 1)
    with (
        use_kernels("auto"),
        pytest.raises(UserError, match=r"flash-attn is not installed.*no-build-isolation"),
    ):
        choose_attention("flash_attn", SHAPE, pack, torch.empty(0))


def test_flash_attn_on_a_cpu_is_refused():
    with pytest.raises(UserError, match="needs a GPU"):
        check_attention_setting("flash_attn", CPU, torch.bfloat16)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kernel", "dtype"), [(CudaFlashKernel, torch.bfloat16), (CudaEfficientKernel, torch.float32)]
)
def test_pytorchs_real_kernels_at_kimis_widths(kernel, dtype):
    assert_kernel_agrees(kernel(), dtype, torch.device("cuda"), 192, 128, 0.02)


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["flash_attn", "flash_attn_4"])
def test_the_real_flash_attn_at_kimis_widths(library):
    widths = {"heads": 2, "key": 192, "value": 128}
    try:
        assert_agrees(TTT_ATTENTION, torch.bfloat16, 500, library, **widths, steps=2, pack="chats")
        assert_agrees(PACKED_ATTENTION, torch.bfloat16, 500, library, **widths, key_heads=2)
    except NotApplicable as reason:
        pytest.skip(str(reason))
