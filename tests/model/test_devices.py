import pytest
import torch

from eagle3_mla.errors import UserError
from eagle3_mla.model import devices
from eagle3_mla.model.devices import default_device, inference_dtype, parse_devices, training_dtype
from eagle3_mla.model.machine import rank_device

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


@pytest.fixture
def nvidia_smi(tmp_path, monkeypatch):
    """Puts a program of that name on the path, which prints the given line."""

    def install(line):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{line}'\n")
        (tmp_path / "nvidia-smi").chmod(0o755)

    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(devices, "_nvidia_gpu", devices._nvidia_gpu.__wrapped__)
    return install


@pytest.mark.parametrize(("driver", "build"), [("550.54.15", "cu126"), ("580.65.06", "cu130")])
def test_a_gpu_that_torch_cannot_use_stops_the_run_and_names_the_install(nvidia_smi, driver, build):
    nvidia_smi(f"NVIDIA H100 80GB HBM3, {driver}")
    for choose in (default_device, rank_device, lambda: parse_devices("cuda")):
        with pytest.raises(UserError, match=f"H100 80GB HBM3 with driver {driver}.*--torch-backend={build}"):
            choose()


def test_the_cpu_is_used_where_there_is_no_gpu_or_it_is_asked_for(nvidia_smi, monkeypatch):
    assert default_device() == CPU
    nvidia_smi("No devices were found")
    assert default_device() == CPU
    nvidia_smi("NVIDIA H100, 550.54.15")
    assert parse_devices("cpu") == [CPU]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert default_device() == rank_device() == CPU
