"""Offloading the trainer from the device, and the advice for a device that runs out of memory."""

import gc
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from eagle3_mla.errors import UserError
from eagle3_mla.model.host_memory import HostArena, aligned
from eagle3_mla.recipe import Recipe

# Only CUDA's caching allocator raises `OutOfMemoryError`. The others raise a `RuntimeError` with these words.
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "not enough memory", "ALLOC_FAILED", "bad_alloc")


class Offloader:
    """An offloader of tensors' contents to the host. The host's memory is pinned, and reused each time."""

    def __init__(self) -> None:
        self._arena = HostArena(0)

    @contextmanager
    def offloaded(self, tensors: Iterable[Tensor], scratch: Iterable[Tensor] = ()) -> Iterator[None]:
        """Free the tensors' memory for the length of the block. `scratch` tensors come back as zeros.

        Storages are emptied and filled again in place, so the views that DDP, ZeRO or FSDP hold stay valid.
        """
        kept = _storages(tensors)
        dropped = [(each, each.nbytes()) for key, each in _storages(scratch).items() if key not in kept]
        size = sum(aligned(storage.nbytes()) for storage in kept.values())
        if size > self._arena.capacity:
            self._arena = HostArena(size, pinned=any(each.device.type == "cuda" for each in kept.values()))
        copies = [(each, self._arena.take(each.nbytes()).copy_(_bytes(each))) for each in kept.values()]
        for storage, _ in (*copies, *dropped):
            storage.resize_(0)
        _empty_cache()
        # No `finally`: an error ends the run, which was saved just before. Copying back to a device that is
        # out of memory would raise a second error and hide the first.
        yield
        _empty_cache()
        for storage, copy in copies:
            storage.resize_(len(copy))
            _bytes(storage).copy_(copy)
        for storage, size in dropped:
            storage.resize_(size)
            _bytes(storage).zero_()


def _storages(tensors: Iterable[Tensor]) -> dict[int, torch.UntypedStorage]:
    storages = (tensor.untyped_storage() for tensor in tensors)
    return {storage.data_ptr(): storage for storage in storages if storage.resizable() and storage.nbytes()}


def _bytes(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _empty_cache() -> None:
    gc.collect()
    torch.cuda.empty_cache()


@contextmanager
def explain_out_of_memory(advice: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or any(
            words in str(error) for words in _OUT_OF_MEMORY
        ):
            raise UserError(advice) from error
        raise


def training_advice(recipe: Recipe) -> str:
    settings = recipe.train
    recompute = "" if settings.recompute else ", or set train.recompute=true"
    online = ""
    if recipe.capture.mode == "online" and not (
        recipe.capture.asks_for_windows or recipe.capture.uses_server
    ):
        online = " capture.backend=streamed keeps the target off the device meanwhile."
    return (
        f"Training ran out of memory. Lower train.pack_rows (now {settings.pack_rows}) and train.pack_tokens "
        f"(now {settings.pack_tokens}){recompute}: the run then resumes, and learns the same. In a new run, "
        f"a lower data.max_length, train.ttt_steps or an EAGLE-3 head's draft.vocab_size helps too, "
        f"as does a block head's higher train.anchor_every.{online}"
    )


def capture_advice(recipe: Recipe) -> str:
    return (
        f"Capture ran out of memory. Lower capture.batch_tokens (now {recipe.capture.batch_tokens}), or "
        "set capture.backend=streamed with a low capture.stream_tokens. Finished work is kept."
    )
