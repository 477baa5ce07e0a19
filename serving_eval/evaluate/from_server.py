"""An evaluation of a running server, from its own counters."""

import bisect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, astuple, replace
from typing import Any

from eagle3_mla.acceptance import Acceptance
from eagle3_mla.console import progress
from eagle3_mla.data.conversations.conversation import Conversation, Message
from eagle3_mla.errors import UserError
from eagle3_mla.model.decoding.plain import Request
from eagle3_mla.serving_eval.evaluate.server_counters import Completion, Server, connect
from eagle3_mla.serving_eval.evaluate.side_by_side import WARM_UP_TOKENS
from eagle3_mla.serving_eval.evaluate.workload import NO_CURVE_UNTIMED, Workload, WorkloadSettings
from eagle3_mla.serving_eval.report.results import (
    Conditions,
    HeadResult,
    LoadPoint,
    QuestionRounds,
    Report,
    Speed,
    context_bucket,
)

_NO_LIMIT = 1 << 62


def evaluate_server(
    target: str,
    url: str,
    baseline_url: str | None,
    settings: WorkloadSettings,
    image_options: Mapping[str, Any] | None = None,
) -> Report:
    """Evaluate a server. Of `target`, no weights are read."""
    if settings.timed == 0 and len(settings.batch_sizes) > 1:
        raise UserError(NO_CURVE_UNTIMED)
    with ExitStack() as stack:
        connections = settings.batch_sizes[-1]
        server = stack.enter_context(connect(url, connections))
        baseline = stack.enter_context(connect(baseline_url, connections)) if baseline_url else None
        workload = Workload.load(target, server.context_limit or _NO_LIMIT, settings, image_options)
        servers = [baseline, server] if baseline else [server]
        for each in servers if settings.timed != 0 else ():
            each.require_concurrency(workload.batch_sizes[-1])
        image_notes = _probe_images(servers, workload)
        result = HeadResult(server.url, None)
        # Timing comes first, while neither server has these prompts in its prefix cache.
        for size in workload.batch_sizes if settings.timed != 0 else ():
            _time(servers, workload, size, result)
        notes = [*_count(server, workload, result), *image_notes]
    for point in result.load_curve:
        if not all(speed.tokens for speed in (point.speed, point.baseline) if speed):
            notes.append(
                f"At batch size {point.batch_size} there is no speed, since a server never decoded that many "
                "requests at once. Raise --max-new-tokens, or the server's limit on running requests."
            )
    if not baseline:
        notes.append("For a speedup, give the same target without a head as --baseline-server.")
    conditions = Conditions(
        target=target,
        source="server",
        prompts=settings.prompts,
        questions=len(workload.questions),
        device=f"{server.engine} serving {server.model}",
        dtype=None,
        batch_size=workload.batch_sizes[0],
        max_new_tokens=settings.max_new_tokens,
        with_images=workload.count_with_images(),
        **asdict(settings.sampling),
    )
    without_head = result.load_curve[0].baseline if result.load_curve else None
    return Report(conditions, [result], without_head, notes, modes=workload.modes)


def _as_sent(server: Server, workload: Workload, requests: Sequence[Request]) -> list[Request]:
    images = workload.template.images
    return [server.unexpanded(one, images.processor) if images and one.images else one for one in requests]


def _complete(server: Server, workload: Workload, requests: Sequence[Request]) -> list[Completion]:
    sent = _as_sent(server, workload, requests)
    return server.complete(sent, workload.settings.sampling, workload.stop_tokens)


def _probe_images(servers: Sequence[Server], workload: Workload) -> list[str]:
    """Refuse servers that ignore images, or that disagree on their tokens. Return the notes for the report.

    The request also warms up each server's tower. It has the smallest image, and none of a prompt's text.
    """
    every = (workload.images(n, len(each.prompts) - 1) for n, each in enumerate(workload.questions))
    image = min(itertools.chain.from_iterable(every), key=lambda one: one.width * one.height, default=None)
    if image is None:
        return []
    conversation = Conversation((Message("user").with_parts([image, "?"]),))
    request = Request(workload.encoder.prompt(conversation), 1, images=[image])
    counts = [_complete(server, workload, [request])[0].prompt_tokens for server in servers]
    for server, count in zip(servers, counts, strict=True):
        if count == len(_as_sent(server, workload, [request])[0].prompt) < len(request.prompt):
            raise UserError(f"The server at {server.url} ignores images. Start it with its vision tower.")
    size = f"a prompt with an image of {image.width}x{image.height}"
    if len(set(counts) - {None}) > 1:
        raise UserError(
            f"The servers make {counts[0]:,} and {counts[1]:,} tokens of {size}, so their speeds cannot be "
            "compared. Give both the same options for the image processor."
        )
    if counts[-1] in (None, len(request.prompt)):
        return []
    return [
        f"The server makes {counts[-1]:,} tokens of {size}, and {len(request.prompt):,} were expected. "
        "So the context lengths here are off. Give the server's processor options as --image-options."
    ]


def _time(servers: Sequence[Server], workload: Workload, size: int, result: HeadResult) -> None:
    """Add the point for this concurrency to the load curve. The last server is the one with the head."""
    batches = workload.timed_requests(size)
    speeds: list[list[Speed]] = [[] for _ in servers]
    replies: list[list[list[int]]] = [[] for _ in servers]
    # Reversed prompts warm the servers up without filling their prefix caches.
    warm_up = [
        Request([token for token in reversed(r.prompt) if token >= 0], min(r.max_new_tokens, WARM_UP_TOKENS))
        for r in batches[0]
    ]
    for server in servers:
        _complete(server, workload, warm_up)
    with progress(f"Timing {size} at once", len(batches), "batches") as bar:
        for number, batch in enumerate(batches):
            for side in range(len(servers))[:: -1 if number % 2 else 1]:
                sent = _as_sent(servers[side], workload, batch)
                done = servers[side].complete_under_load(
                    sent, workload.settings.sampling, workload.stop_tokens
                )
                speeds[side].append(decoding_speed(done))
                replies[side] += [completions[0].tokens for completions in done]
            bar.advance()
    totals = [Speed(*map(sum, zip(*map(astuple, each), strict=True))) for each in speeds]
    if not result.load_curve:
        result.speed = totals[-1]
        if len(servers) > 1 and workload.settings.sampling.temperature == 0:
            result.diverged = sum(plain != drafted for plain, drafted in zip(*replies, strict=True))
    result.load_curve.append(LoadPoint(size, None, totals[0] if len(servers) > 1 else None, totals[-1]))


def decoding_speed(by_connection: Sequence[Sequence[Completion]]) -> Speed:
    """Time only the steps in which every connection was decoding, as our own decoder's clock does.

    A prefill holds up all running requests. The side with the head finishes replies more unevenly, so it
    starts more requests, and would be charged for more prefills. So the wait between two arrivals counts only
    if no request was between its sending and its first token, nor a connection between two requests.
    """
    start = min(completions[0].sent_at for completions in by_connection)
    all_started = max(completions[0].first_at for completions in by_connection)
    end = max(completions[0].last_at for completions in by_connection)  # after it the load falls
    refills = sorted(
        (before.last_at, after.first_at)
        for completions in by_connection
        for before, after in itertools.pairwise(completions)
    )
    begins = [start, *(begin for begin, _ in refills)]
    latest_ends = list(itertools.accumulate((stop for _, stop in refills), max, initial=all_started))
    tokens = 0
    waited = 0.0
    for completion in itertools.chain.from_iterable(by_connection):
        for (before, _), (after, count) in itertools.pairwise(completion.arrivals):
            if after <= end and latest_ends[bisect.bisect_left(begins, after) - 1] <= before:
                tokens += count
                waited += after - before
    size = len(by_connection)
    return Speed(size, tokens, waited / size, all_started - start, waited)


def _count(server: Server, workload: Workload, result: HeadResult) -> list[str]:
    """Fill in the outputs and the acceptance; return the notes for the report."""
    answers: list[list[list[int]]] = [[] for _ in workload.questions]
    counted = server.counted_rounds() if server.engine == "vLLM" else None
    with progress(
        "Evaluation", sum(len(question.turns) for question in workload.questions), "replies"
    ) as bar:
        for turn in range(workload.turns):
            requests = workload.next_requests(turn, answers)
            for batch in _batches(workload, requests):
                completions = _complete(server, workload, [requests[index] for index in batch])
                rounds = [completion.rounds_by_gain for completion in completions]
                if counted is not None:  # vLLM counts for the whole server, so the batch is one unit
                    before = counted
                    counted = server.counted_rounds()
                    rounds = [tuple(now - then for now, then in zip(counted, before, strict=True))]
                for index, completion in zip(batch, completions, strict=True):
                    answers[index].append(completion.tokens)
                for index, found in zip(batch, rounds, strict=False):
                    context = context_bucket(len(requests[index].prompt) + len(answers[index][-1]) // 2)
                    category = workload.questions[index].category
                    with_images = bool(requests[index].images)
                    result.by_question.append(
                        QuestionRounds(index, category, context, Acceptance(found), with_images)
                    )
                bar.advance(len(batch))

    result.outputs = [answer for turns in answers for answer in turns]
    width = max(len(part.acceptance.rounds_by_gain) for part in result.by_question)
    result.by_question = [
        replace(part, acceptance=Acceptance((*part.acceptance.rounds_by_gain, *[0] * width)[:width]))
        for part in result.by_question
    ]
    generated = sum(len(output) - 1 for output in result.outputs)
    found_tokens = result.overall.acceptance.tokens
    if generated and not found_tokens:
        raise UserError(f"The server at {server.url} counted no speculation. Start it with a draft head.")
    if found_tokens > generated + 2 * width * len(result.outputs):
        raise UserError(
            f"The counters of {server.url} rose by {found_tokens:,} tokens, and these replies have "
            f"{generated:,}. Other clients are using it, so its acceptance is not that of these prompts. "
            "Measure a server that has no other traffic."
        )
    notes = workload.notes(len(result.outputs))
    notes.append(
        "A server also counts drafts accepted past a reply's end, so short replies read a little high."
    )
    return notes


def _batches(workload: Workload, requests: Mapping[int, Request]) -> Iterator[list[int]]:
    """Yield batches of prompts that the report does not tell apart: vLLM counts only for a whole batch."""

    def category(index: int) -> tuple[str, str | None, bool]:
        return workload.questions[index].category, workload.modes.get(index), bool(requests[index].images)

    order = {name: place for place, name in enumerate(dict.fromkeys(map(category, requests)))}
    indices = sorted(requests, key=lambda index: (order[category(index)], len(requests[index].prompt)))
    for _, group in itertools.groupby(indices, category):
        while batch := list(itertools.islice(group, workload.batch_sizes[0])):
            yield batch
