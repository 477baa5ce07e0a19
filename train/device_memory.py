"""Making room on the device, and saying what to lower when there is none."""

import gc
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from eagle3_mla.errors import UserError
from eagle3_mla.recipe import Recipe

# Only CUDA's caching allocator raises `OutOfMemoryError`. The others raise a `RuntimeError` with these words.
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "not enough memory", "ALLOC_FAILED", "bad_alloc")


@contextmanager
def parked(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Move the tensors' contents to the host for the length of the block, in which they must not be read.

    Their storages are emptied and filled again in place, so the views that DDP, ZeRO or FSDP hold stay valid.
    """
    storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in tensors}
    copies = [
        (storage, torch.UntypedStorage(storage.nbytes()).copy_(storage))
        for storage in storages.values()
        if storage.resizable()
    ]
    for storage, _ in copies:
        storage.resize_(0)
    _return_cached_memory()
    # No `finally`: an error ends the run, which was saved just before. Copying back to a device that is out
    # of memory would raise a second error and hide the first.
    yield
    _return_cached_memory()
    for storage, copy in copies:
        storage.resize_(copy.nbytes())
        storage.copy_(copy)


def _return_cached_memory() -> None:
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
    online = " capture.mode=rolling keeps the target off the device meanwhile." * (
        recipe.capture.mode == "online"
    )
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
