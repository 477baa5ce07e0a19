"""Tokenizing a stream of rows on all cores, in order and in bounded memory."""

import itertools
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from eagle3_mla.data.chat.encoder import EncodedRow, RowEncoder
from eagle3_mla.data.chat.loading import image_reader, load_encoder
from eagle3_mla.data.conversations.conversation import (
    BadImage,
    BadRow,
    Conversation,
    Pretokenized,
    RenderedText,
    Row,
)
from eagle3_mla.data.conversations.exchanges import (
    NOT_SUPERVISED,
    Exchanges,
    exchanges_of_conversation,
    exchanges_of_tokens,
)
from eagle3_mla.data.conversations.fingerprints import (
    Fingerprint,
    of_conversation,
    of_pretokenized,
    of_tokens,
)
from eagle3_mla.data.conversations.values import MAX_ROW_WITH_IMAGES
from eagle3_mla.data.images.reader import ImageReader, Links
from eagle3_mla.data.prepare.repeated_replies import ONLY_HISTORY, encode_without
from eagle3_mla.data.sources.records import Record
from eagle3_mla.errors import UserError
from eagle3_mla.recipe.schema import Recipe

BATCH_ROWS = 256
_BATCH_CHARACTERS = 500_000
_SMALL_INPUT_BATCHES = 24  # this many take about as long as a worker needs to import transformers
_WORKER_BYTES = 1 << 30
_worker_readers: tuple[RowEncoder, ImageReader] | None = None  # loaded once in each worker process


@dataclass(frozen=True)
class TokenizedRow:
    shape: str
    unread: tuple[str, ...]
    encoded: EncodedRow
    source: int
    fingerprint: Fingerprint
    exchanges: Exchanges
    given_exchanges: Exchanges  # the exchanges before regeneration
    held_out: bool | None  # if that is decided already
    model: str | None  # the model that the given row names
    temperature: float | None  # of the given row's request, whatever regeneration used


RowResult = tuple[str, TokenizedRow | BadRow]  # a row's location in its file, and what became of it


@dataclass(frozen=True)
class _WorkerResult:
    rows: list[RowResult]
    links: Links  # this and the next are what the worker's reader of images has learnt since its last batch
    has_met_images: bool


def tokenize(
    records: Iterable[Record], encoder: RowEncoder, images: ImageReader, recipe: Recipe
) -> Generator[RowResult, None, None]:
    batches = _batches(records)
    small = 1 if recipe.data.workers else _SMALL_INPUT_BATCHES
    first, is_small = _first_batches(batches, small)
    workers = 1 if is_small else recipe.data.workers or _default_workers()
    batches = itertools.chain(first, batches)
    if workers == 1:
        for batch in batches:
            yield from _tokenize_batch(batch, encoder, images)
    else:
        yield from _tokenize_in_workers(batches, images, recipe, workers)


def _first_batches(batches: Iterator[list[Record]], most: int) -> tuple[list[list[Record]], bool]:
    """Read ahead, and return whether there are no more than `most` batches, of no great size."""
    first = []
    size = 0
    for batch in batches:
        first.append(batch)
        size += sum(map(_size, batch))
        if len(first) > most or size > MAX_ROW_WITH_IMAGES:
            return first, False
    return first, True


def _size(record: Record) -> int:
    return len(str(record.raw)) + (_size(record.asked) if record.asked else 0)


def _default_workers() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(min(cores, psutil.virtual_memory().available // _WORKER_BYTES), 1)


def _batches(records: Iterable[Record]) -> Iterator[list[Record]]:
    batch = []
    size = 0
    for record in records:
        batch.append(record)
        size += _size(record)
        if len(batch) == BATCH_ROWS or size >= _BATCH_CHARACTERS:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch


def _tokenize_in_workers(
    batches: Iterator[list[Record]], images: ImageReader, recipe: Recipe, workers: int
) -> Iterator[RowResult]:
    # Spawned, since a fork would inherit the locks of torch's and the tokenizer's threads.
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), initializer=_start_worker)
    pending: deque[Future[_WorkerResult]] = deque()
    assert images.folder

    def next_rows() -> list[RowResult]:
        result = pending.popleft().result()
        images.links.update(result.links)
        images.has_met_images |= result.has_met_images
        return result.rows

    try:
        for batch in batches:
            pending.append(pool.submit(_tokenize_in_worker, batch, recipe, images.folder.path))
            if len(pending) > 2 * workers:
                yield from next_rows()
        while pending:
            yield from next_rows()
    except BrokenProcessPool as error:
        raise UserError(
            "A tokenizing process ended early: memory ran out, or the calling script lacks an "
            "`if __name__ == '__main__'` guard. Lower data.workers; 1 starts no process."
        ) from error
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    os.environ.update(TOKENIZERS_PARALLELISM="false", OMP_NUM_THREADS="1")
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _tokenize_in_worker(batch: list[Record], recipe: Recipe, images_dir: Path) -> _WorkerResult:
    global _worker_readers
    if not _worker_readers:
        encoder = load_encoder(recipe)
        _worker_readers = (encoder, image_reader(encoder, recipe.data, images_dir))
    encoder, images = _worker_readers
    images.links = {}
    return _WorkerResult(_tokenize_batch(batch, encoder, images), images.links, images.has_met_images)


def _tokenize_batch(batch: list[Record], encoder: RowEncoder, images: ImageReader) -> list[RowResult]:
    results: list[RowResult] = []
    for record in batch:
        try:
            results.append((record.location, _tokenize_row(record, encoder, images)))
        except BadRow as error:
            reason = error.reason + ONLY_HISTORY if record.repeated else error.reason
            results.append((record.location, BadRow(reason, error.detail)))
    return results


def _read_row(record: Record, images: ImageReader) -> Row:
    try:
        return record.row(images)
    except BadImage:
        if not record.asked:
            raise
    record.asked.row(images)  # an answer's image was lost or damaged, and this stores it again
    return record.row(images)


def _tokenize_row(record: Record, encoder: RowEncoder, images: ImageReader) -> TokenizedRow:
    row = _read_row(record, images)
    encoded = encode_without(row.content, record.repeated, encoder)
    exchanges = _exchanges(row, encoded, encoder)
    # Regeneration replaces the replies and may end a conversation early, so the given row identifies it.
    asked = record.asked or record
    given = asked.row(images) if record.asked else row
    encoded.notes.update(given.notes)
    fingerprint = _fingerprint(given, encoded)
    return TokenizedRow(
        shape=row.shape,
        unread=() if record.self_prompted else given.unread,  # that file's other columns are our own
        encoded=encoded,
        source=record.source,
        fingerprint=replace(fingerprint, given_id=asked.side.conversation) if asked.side else fingerprint,
        exchanges=exchanges,
        given_exchanges=_exchanges(given, encoded, encoder) if record.asked else exchanges,
        held_out=asked.side.held_out if asked.side else None,
        model=given.model,
        temperature=given.content.served.temperature if isinstance(given.content, Conversation) else None,
    )


def _exchanges(row: Row, encoded: EncodedRow, encoder: RowEncoder) -> Exchanges:
    content = row.content
    if isinstance(content, Conversation) and not encoder.is_rendered_prompt(content):
        return exchanges_of_conversation(content)
    exchanges = exchanges_of_tokens(encoded.samples[0].tokens, encoded.samples[0].mask)
    if isinstance(content, Conversation):
        with suppress(BadRow):  # the prompt holds no earlier reply
            (history,) = encoder.encode(RenderedText(content.messages[0].content)).samples
            earlier = exchanges_of_tokens(history.tokens, history.mask).items
            items = (*(item._replace(position=NOT_SUPERVISED) for item in earlier), *exchanges.items)
            return replace(exchanges, items=items)
    return exchanges


def _fingerprint(row: Row, encoded: EncodedRow) -> Fingerprint:
    if isinstance(row.content, Conversation):
        return of_conversation(row.content)
    if isinstance(row.content, Pretokenized):
        return of_pretokenized(row.content)
    return of_tokens(encoded.samples[0].tokens.tolist(), encoded.samples[0].mask.tolist())
