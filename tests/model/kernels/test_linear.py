import pytest
import torch

from eagle3_mla.model.kernels import linear as module
from eagle3_mla.model.kernels.linear import linear
from eagle3_mla.model.layers.linear import Linear, prepack

pytestmark = pytest.mark.skipif(not module.HAS_ONEDNN, reason="needs oneDNN on an x86 processor")


@pytest.mark.parametrize("size", [(300, 400), (400, 300)])
def test_products_through_onednn_and_their_gradients_equal_pytorchs(monkeypatch, size):
    monkeypatch.setattr(module, "MKL_IS_SLOW", True)
    x, weight = torch.randn(2, 200, size[1], requires_grad=True), torch.randn(size, requires_grad=True)
    found, wanted = linear(x, weight), x @ weight.T
    assert "OneDnn" in found.grad_fn.name()
    grad = torch.randn_like(wanted)
    results = [[out, *torch.autograd.grad(out, (x, weight), grad)] for out in (found, wanted)]
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("rows", [1, 3, 4, 40])
@torch.no_grad()
def test_prepacked_weights_give_the_same_product(rows):
    layer, x = Linear(300, 400), torch.randn(1, rows, 600)[..., ::2]
    layer.weight.normal_()
    prepack(layer)
    assert layer.packed is not None
    torch.testing.assert_close(layer(x), x @ layer.weight.T, atol=1e-3, rtol=1e-4)
