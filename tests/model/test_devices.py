import pytest
import torch

from eagle3_mla.errors import UserError
from eagle3_mla.model.devices import inference_dtype, parse_devices, training_dtype

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)


def test_devices_are_named_one_by_one_or_all_at_once(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert parse_devices("all") == parse_devices("cuda, cuda:1") == [GPU, torch.device("cuda", 1)]
    with pytest.raises(UserError, match="this machine has cpu, cuda:0, cuda:1"):
        parse_devices("cpu,cuda:2")


@pytest.mark.parametrize(("native", "on_cpu"), [(True, torch.bfloat16), (False, torch.float32)])
def test_a_cpu_uses_bfloat16_only_to_train_and_only_if_it_has_the_instructions(monkeypatch, native, on_cpu):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: native)
    assert training_dtype("auto", CPU) == on_cpu
    assert inference_dtype("auto", CPU) == training_dtype("float32", CPU) == torch.float32
    assert inference_dtype("auto", GPU) == training_dtype("auto", GPU) == torch.bfloat16
