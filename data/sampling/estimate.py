"""Estimating a recipe's tokens in seconds, in two steps.

Many rows are drawn and measured in characters. A few of those are tokenized, and weighted so that their
characters add up to those of the many.
"""

import json
import math
import random
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from eagle3_mla.data.chat.encoder import EncodedRow
from eagle3_mla.data.chat.loading import image_reader
from eagle3_mla.data.chat.notes import PAST_MAX_LENGTH
from eagle3_mla.data.conversations.conversation import BadRow, Conversation, Pretokenized
from eagle3_mla.data.conversations.exchanges import exchanges_of_conversation, reply_spans
from eagle3_mla.data.images.reader import ImageReader
from eagle3_mla.data.prepare.repeated_replies import encode_without
from eagle3_mla.data.run_inputs import RunInputs
from eagle3_mla.data.sampling.drawing import draw_rows
from eagle3_mla.data.sampling.histories import DrawnRow, drawn_rows, message_text
from eagle3_mla.data.sampling.traffic import Column, Means, Traffic, common_lengths
from eagle3_mla.data.sampling.unopened_images import Content, image_count
from eagle3_mla.data.sources.mixing import row_quotas
from eagle3_mla.data.stores.prefixes import shared_lengths, sharing_order
from eagle3_mla.data.stores.tokens import Sample
from eagle3_mla.errors import UserError
from eagle3_mla.model.vision.image import image_positions

DRAWN_CHARACTERS = 100_000_000
TOKENIZED_CHARACTERS = 4_000_000
BYTES_PER_TOKEN = 4  # without a tokenizer
_IMAGE_CHARACTERS = 20_000  # take about as long to tokenize as an image takes to open
_MIN_TOKENIZED_ROWS = 40
_MAX_TOKENIZED_ROWS = 2000
_TOO_LONG = "prompt too long"
_Encode = Callable[[Content, Collection[int]], EncodedRow]  # a row, and its replies that are only history


@dataclass(frozen=True)
class SampledData:
    traffic: Traffic | None  # None if no row has a reply to train on
    rows: float  # in the whole data
    drawn_rows: int
    tokenizer_problem: str | None  # why the tokens were told from bytes, if they were
    row_problem: str | None = None  # why there is no traffic
    lost_share: float = 0  # of the replies: those that start beyond `data.max_length`


def sample_data(run: RunInputs, scratch: Path) -> SampledData:
    """Estimate what `prepare` would make of the recipe's own rows. Fetched images go to `scratch`."""
    rng = random.Random(0)
    rows = _draw_mix(run, rng)
    if not rows:
        raise UserError("None of the sampled rows is readable. `eagle3-mla prepare` says why.")
    problem = None
    images = None
    encode: _Encode
    try:
        encode = partial(encode_without, encoder=run.encoder)
        images = image_reader(run.encoder, run.recipe.data, scratch / "images")
    except UserError as error:
        problem = str(error)
        encode = partial(_by_bytes, run.recipe.data.max_length)
    found = SampledData(None, sum(row.weight for row in rows), len(rows), problem)
    try:
        traffic, lost_share = _tokenize(_subsample(rows, rng), encode, images)
    except BadRow as error:
        return replace(found, row_problem=error.reason, lost_share=float(error.reason == _TOO_LONG))
    return replace(found, traffic=traffic, lost_share=lost_share)


def _draw_mix(run: RunInputs, rng: random.Random) -> list[DrawnRow]:
    """Draw from the sources that are trained on, each weighted by the share of it that `Mix` would take."""
    data = run.recipe.data
    sources = [source for source in run.sources if source.files and source.role != "eval_path"]
    draws = [draw_rows(source, DRAWN_CHARACTERS / len(sources), rng) for source in sources]
    sizes = [round(sum(1 / chance for chance in draw.chances)) for draw in draws]
    rows = []
    most = data.max_rows
    for role in ("path", "replay"):
        numbers = [number for number, source in enumerate(sources) if source.role == role]
        quotas = row_quotas([sizes[n] for n in numbers], [sources[n].source.weight for n in numbers], most)
        for number, quota in zip(numbers, quotas, strict=True):
            if quota:
                rows += drawn_rows(draws[number], quota / sizes[number], data.split_turns, rng)
        share = data.replay_share
        most = round(sum(quotas) * share / (1 - share)) if share < 1 else None
    return rows


def _characters(row: DrawnRow) -> tuple[float, float, float]:
    """Return a row's characters: all of them, those after its history, and those that it supervises."""
    if not isinstance(row.content, Conversation):
        return row.size, row.size, row.size
    messages = row.content.messages
    sizes = [len(message_text(message)) + 1 for message in messages]
    whole = sum(sizes) + len(json.dumps(row.content.tools))
    replies = [
        n for n, message in enumerate(messages) if message.role == "assistant" and not message.context_only
    ]
    added = sum(sizes[max(row.repeated) + 1 :]) if row.repeated else whole
    return whole, added, sum(sizes[number] for number in set(replies).difference(row.repeated))


def _subsample(rows: Sequence[DrawnRow], rng: random.Random) -> list[DrawnRow]:
    """Return the rows to tokenize, with new weights. A row that adds much to any total is likelier."""
    weights = np.array([row.weight for row in rows])
    sizes = np.array([(1, *_characters(row), image_count(row.content)) for row in rows], float)
    totals = weights @ sizes
    work = sizes[:, 1] + _IMAGE_CHARACTERS * sizes[:, -1]
    sizes = sizes[:, totals > 0] / totals[totals > 0]
    importance = weights * sizes.mean(1)
    count = min(max(TOKENIZED_CHARACTERS / (importance @ work), _MIN_TOKENIZED_ROWS), _MAX_TOKENIZED_ROWS)
    if count >= len(rows):
        return list(rows)
    chances = np.minimum(count * importance, 1)
    order = np.argsort(sizes[:, 1], kind="stable")  # even steps through this order take rows of every length
    chosen = order[np.diff(np.floor(np.r_[0, np.cumsum(chances[order])] + rng.random())) > 0]
    calibrated = _calibrate(weights[chosen] / chances[chosen], sizes[chosen])
    return [replace(rows[n], weight=weight) for n, weight in zip(chosen, calibrated.tolist(), strict=True)]


def _calibrate(weights: Column, sizes: Column) -> Column:
    """Return the nearest weights with which each column of `sizes` adds up to 1."""
    factors = np.linalg.lstsq((sizes.T * weights) @ sizes, 1 - weights @ sizes, rcond=1e-6)[0]
    return np.asarray(weights * np.maximum(1 + sizes @ factors, 0.1))


def _tokenize(rows: Sequence[DrawnRow], encode: _Encode, images: ImageReader | None) -> tuple[Traffic, float]:
    """Return the rows' traffic, and the share of their replies that `data.max_length` loses."""
    samples: list[Sample] = []
    weights = []
    history = []
    conversations = []
    faults = Counter[str]()
    lost = 0.0
    for number, row in enumerate(rows):
        try:
            if images and image_count(row.content):
                row = replace(row, content=row.record.row(images, store=False).content)
            encoded = encode(row.content, row.repeated)
        except BadRow as error:
            faults[error.reason] += 1
            lost += row.weight if error.reason == _TOO_LONG else 0
            continue
        own = encoded.samples
        lost += row.weight * encoded.notes[PAST_MAX_LENGTH]
        before = _previous_request(row, encode)
        history += shared_lengths([*before, *own])[len(before) :]
        samples += own
        weights += [row.weight] * len(own)
        conversations += [_conversation_key(row.content, number)] * len(own)
    if not samples:
        raise BadRow(faults.most_common(1)[0][0])
    common = common_lengths(
        *sharing_order(samples.__getitem__, len(samples)), np.array(conversations, np.uint64)
    )
    columns = np.array(
        [(len(s.tokens), len(s.label_positions), image_positions(s.tokens)) for s in samples], float
    )
    lengths, labels, image_tokens = columns.T
    shares = np.array(weights)
    means = Means.of(samples, shares)
    traffic = Traffic(shares, lengths, labels, np.array(history, float), common, image_tokens, means)
    replies = float(shares @ [len(reply_spans(sample.mask)) for sample in samples])
    return traffic, lost / (lost + replies)


def _previous_request(row: DrawnRow, encode: _Encode) -> list[Sample]:
    """Return the last sample of the request that this one continues, rebuilt from its history.

    A history may lack the reasoning that the request had. The row's own then stands in for it, since the two
    samples part where it begins.
    """
    if not (row.repeated and isinstance(row.content, Conversation)):
        return []
    *earlier, last = sorted(row.repeated)
    messages = row.content.messages
    reply = replace(messages[last], reasoning=messages[last].reasoning or messages[-1].reasoning)
    with suppress(BadRow):
        return encode(replace(row.content, messages=(*messages[:last], reply)), earlier).samples[-1:]
    return []


def _conversation_key(content: Content, number: int) -> int:
    return exchanges_of_conversation(content).items[0].key if isinstance(content, Conversation) else number


def _by_bytes(max_length: int, content: Content, repeated: Collection[int]) -> EncodedRow:
    """Return a sample in which each few bytes of the text stand for a token. It has no image tokens."""
    if isinstance(content, Pretokenized):
        tokens = list(content.ids)
        mask = list(content.mask)
    elif isinstance(content, Conversation):
        tokens = _byte_tokens(json.dumps(content.tools))
        mask = [False] * len(tokens)
        for number, message in enumerate(content.messages):
            own = _byte_tokens(message_text(message))
            tokens += own
            mask += [
                message.role == "assistant" and not message.context_only and number not in repeated
            ] * len(own)
    else:
        raise BadRow("only a tokenizer finds the replies of a rendered text")
    sample = Sample(np.array(tokens[:max_length], np.int32), np.array(mask[:max_length], bool))
    if not len(sample.label_positions):
        raise BadRow(_TOO_LONG if any(mask) else "no reply")
    lost = len(reply_spans(np.array(mask))) - len(reply_spans(sample.mask))
    return EncodedRow([sample], len(tokens) > max_length, Counter({PAST_MAX_LENGTH: lost}))


def _byte_tokens(text: str) -> list[int]:
    """Return ids that two texts share as far as they begin alike."""
    data = text.encode(errors="replace")
    padded = data.ljust(math.ceil(len(data) / BYTES_PER_TOKEN) * BYTES_PER_TOKEN)
    return list((np.frombuffer(padded, np.uint32) >> 1).tolist())
