"""Choosing the device, and the dtype to compute in on it."""

import torch

from eagle3_mla.errors import UserError

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def default_device() -> torch.device:
    return (
        torch.device("cuda", torch.cuda.current_device())
        if torch.cuda.is_available()
        else torch.device("cpu")
    )


def parse_devices(text: str | None) -> list[torch.device]:
    """The value of `--devices`: `cpu`, `cuda:0,cuda:1` and the like, or `all` for every GPU."""
    if text is None:
        return [default_device()]
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    names = gpus if text == "all" else [name.strip() for name in text.split(",")]
    names = ["cuda:0" if name == "cuda" else name for name in names]
    if not names or any(name not in ("cpu", *gpus) for name in names):
        raise UserError(f"--devices is {text}, but this machine has {', '.join(['cpu', *gpus])}.")
    return [torch.device(name) for name in names]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def inference_dtype(name: str, device: torch.device) -> torch.dtype:
    """`auto` is bfloat16 on a GPU. On a CPU it is float32, so that outputs equal those of transformers."""
    if name == "auto":
        return torch.bfloat16 if device.type == "cuda" else torch.float32
    if name not in DTYPES:
        raise UserError(f"There is no dtype {name}. Choose auto, {', '.join(DTYPES)}.")
    return DTYPES[name]


def training_dtype(name: str, device: torch.device) -> torch.dtype:
    """`auto` is bfloat16 wherever the hardware has it. A CPU that emulates it is four times slower."""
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
    return f"{cpu_field('model name') or 'CPU'}, {threads} thread{'s' * (threads > 1)}"


def cpu_field(name: str) -> str:
    """The value of a field of /proc/cpuinfo. Empty if there is none, as on other systems than Linux."""
    try:
        with open("/proc/cpuinfo") as lines:
            return next((line.partition(":")[2].strip() for line in lines if line.startswith(name)), "")
    except OSError:
        return ""
