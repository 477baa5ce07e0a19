import pytest
import torch

from eagle3_mla.model.kernels import linear as module
from eagle3_mla.model.kernels.linear import linear
from eagle3_mla.model.layers.linear import Linear, prepack
from tests.fixtures.kernel_comparison import DTYPES, assert_agrees

needs_onednn = pytest.mark.skipif(not module.HAS_ONEDNN, reason="needs oneDNN on an x86 processor")


@needs_onednn
@pytest.mark.parametrize("size", [(300, 400), (400, 300)])
def test_products_through_onednn_and_their_gradients_equal_pytorchs(monkeypatch, size):
    monkeypatch.setattr(module, "MKL_IS_SLOW", True)
    x, weight = torch.randn(2, 200, size[1], requires_grad=True), torch.randn(size, requires_grad=True)
    found, wanted = linear(x, weight), x @ weight.T
    assert "OneDnn" in found.grad_fn.name()
    grad = torch.randn_like(wanted)
    results = [[out, *torch.autograd.grad(out, (x, weight), grad)] for out in (found, wanted)]
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-4)


@needs_onednn
@pytest.mark.parametrize("rows", [1, 3, 4, 40])
@torch.no_grad()
def test_prepacked_weights_give_the_same_product(rows):
    layer, x = Linear(300, 400), torch.randn(1, rows, 600)[..., ::2]
    layer.weight.normal_()
    prepack(layer)
    assert layer.packed is not None
    torch.testing.assert_close(layer(x), x @ layer.weight.T, atol=1e-3, rtol=1e-4)


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_product_that_adds_into_the_gradient(dtype):
    assert_agrees(module.WEIGHT_GRADIENT, dtype, 37, "addmm", outputs=24, inputs=40)


@pytest.mark.parametrize("size", [(300, 400), (400, 300)])
@pytest.mark.parametrize("zeros", [torch.zeros_like, module.zero_weight_gradient])
def test_weight_gradients_are_added_along_the_strides_of_their_total(monkeypatch, size, zeros):
    weight, grad, x = torch.empty(size), torch.randn(2, 5, size[0]), torch.randn(2, 5, size[1])
    total, strides, add = zeros(weight), [], torch.Tensor.add_
    monkeypatch.setattr(torch.Tensor, "add_", lambda to, part: (strides.append(part.stride()), add(to, part)))
    for _ in range(2):
        module.gradient_adder(weight)(total, grad, x)
    assert strides == [total.stride()] * 2
    torch.testing.assert_close(total, 2 * torch.einsum("bto,bti->oi", grad, x), atol=1e-4, rtol=1e-4)


def test_every_use_of_a_compute_copy_adds_to_the_float32_gradient():
    weight = torch.ones(2, 3, requires_grad=True)
    weight.grad = torch.full((2, 3), 1000.0)  # beside which bfloat16 would lose the rest
    module.keep_compute_copy(weight, torch.bfloat16)
    uses = [module.in_compute_type(weight) * 0.25, module.in_compute_type(weight) * 0.5]
    uses.append(module.mixed_linear(torch.full((1, 3), 0.125), weight))
    assert {use.dtype for use in uses} == {torch.bfloat16}
    sum(use.sum() for use in uses).backward()
    assert weight.grad.unique().tolist() == [1000.875]
