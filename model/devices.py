"""Choosing the device, and the dtype to compute in on it."""

import functools
import os
import re
import subprocess

import torch

from eagle3_mla.errors import UserError
from eagle3_mla.launch import Launch

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_CUDA_13_DRIVER = 580


def has_gpu() -> bool:
    """Return whether torch has a GPU.

    One that it cannot use is refused: on the CPU the work would take weeks.
    """
    if torch.cuda.is_available():
        return True
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1", "NoDevFiles")
    if hidden or Launch.from_environment().cpu_only or not (found := _nvidia_gpu()):
        return False
    name, driver = found
    build = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
    backend = "cu130" if int(driver.partition(".")[0]) >= _CUDA_13_DRIVER else "cu126"
    raise UserError(
        f"This machine has an {name} with driver {driver}, and torch {torch.__version__}, which is built "
        f"{build}, cannot use it. CUDA 13 needs driver {_CUDA_13_DRIVER}. Install the build for this driver: "
        f"`uv pip install --reinstall-package torch torch=={torch.__version__.partition('+')[0]} "
        f"--torch-backend={backend}`. To run on the CPU, set CUDA_VISIBLE_DEVICES to the empty string."
    )


@functools.cache
def _nvidia_gpu() -> tuple[str, str] | None:
    """Return the name and driver version of the first GPU that this process is allowed to see."""
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        listed = subprocess.run(query, capture_output=True, text=True, timeout=60, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    found = re.search(r"^(.+), (\d+[\d.]*)$", listed, re.MULTILINE)
    return (found[1], found[2]) if found else None


def default_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if has_gpu() else torch.device("cpu")


def parse_devices(text: str | None) -> list[torch.device]:
    """Parse the value of `--devices`: `cpu`, `cuda:0,cuda:1` and the like, or `all` for every GPU."""
    if text is None:
        return [default_device()]
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    names = gpus if text == "all" else [name.strip() for name in text.split(",")]
    names = ["cuda:0" if name == "cuda" else name for name in names]
    if not names or any(name not in ("cpu", *gpus) for name in names):
        has_gpu()  # which names the cause, if there is a GPU that torch cannot use
        raise UserError(f"--devices is {text}, but this machine has {', '.join(['cpu', *gpus])}.")
    return [torch.device(name) for name in names]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def inference_dtype(name: str, device: torch.device) -> torch.dtype:
    """Return the dtype for inference.

    `auto` is bfloat16 on a GPU. On a CPU it is float32, so that outputs equal those of transformers.
    """
    if name == "auto":
        return torch.bfloat16 if device.type == "cuda" else torch.float32
    if name not in DTYPES:
        raise UserError(f"There is no dtype {name}. Choose auto, {', '.join(DTYPES)}.")
    return DTYPES[name]


def training_dtype(name: str, device: torch.device) -> torch.dtype:
    """Return the dtype for training.

    `auto` is bfloat16 wherever the hardware has it. A CPU that emulates it is four times slower.
    """
    if name == "auto" and device.type == "cpu" and torch.cpu._is_avx512_bf16_supported():
        return torch.bfloat16
    return inference_dtype(name, device)


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    threads = torch.get_num_threads()
    return f"{cpu_field('model name') or 'CPU'}, {threads} thread{'s' if threads > 1 else ''}"


def cpu_field(name: str) -> str:
    """Return the value of a field of /proc/cpuinfo. It is empty if there is none, as outside Linux."""
    try:
        with open("/proc/cpuinfo") as lines:
            return next((line.partition(":")[2].strip() for line in lines if line.startswith(name)), "")
    except OSError:
        return ""
