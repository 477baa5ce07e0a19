"""Reading a target's weights ahead of the device."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from eagle3_mla.model.target.loading import Weights

_READERS = 4  # an NVMe disk needs several reads in flight


def prefetched(
    reads: Iterable[tuple[Callable[[], Weights], float]], budget: float, device: torch.device
) -> Generator[Weights, None, None]:
    """The result of each read, in order and on `device`. Each comes with its size in bytes.

    While the caller works on one, threads fetch those after it: at least one, and up to `budget` bytes.
    """
    stream = torch.cuda.Stream(device) if device.type == "cuda" else None
    pending: deque[tuple[Future[Weights], float]] = deque()
    ahead = 0.0
    # A new thread starts on the first GPU, and would open a context there.
    readers = (
        ThreadPoolExecutor(_READERS, initializer=torch.cuda.set_device, initargs=(stream.device,))
        if stream
        else ThreadPoolExecutor(1)
    )
    try:
        for read, size in reads:
            pending.append((readers.submit(_fetch, read, stream), size))
            ahead += size
            while len(pending) > 1 and ahead > budget:
                ahead -= pending[0][1]
                yield pending.popleft()[0].result()
        while pending:
            yield pending.popleft()[0].result()
    finally:
        readers.shutdown(cancel_futures=True)


def _fetch(read: Callable[[], Weights], stream: torch.cuda.Stream | None) -> Weights:
    weights = read()
    if stream is None:
        return weights
    with torch.cuda.stream(stream):  # the copy blocks this thread, and runs beside the device's work
        weights = {name: weight.to(stream.device) for name, weight in weights.items()}
    for weight in weights.values():
        for tensor in weight.tensors:  # their memory must outlive the kernels that read it
            tensor.record_stream(torch.cuda.default_stream(stream.device))
    return weights
