"""Answers from the target in this process, in batches."""

import itertools
import json
import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from eagle3_mla.console import say
from eagle3_mla.data.chat.replies import CALL, ReplyWriter, opens_thinking
from eagle3_mla.data.conversations.conversation import (
    THINK_OPEN,
    BadRow,
    Conversation,
    GeneratedTokens,
    Message,
    ToolCall,
)
from eagle3_mla.data.conversations.messages import split_inline_reasoning
from eagle3_mla.data.regenerate.conversation_replay import PROMPT_ATTEMPTS, Replay, parsed_arguments
from eagle3_mla.data.run_inputs import RunInputs
from eagle3_mla.data.stores.feature_identity import FeatureSettings
from eagle3_mla.data.stores.recorded_states import Recorder, recorded_layers
from eagle3_mla.errors import UserError
from eagle3_mla.model.decoding.capacity import cache_rows_that_fit, decoding_obstacle, should_dequantize_here
from eagle3_mla.model.decoding.graphs import CudaGraphRounds
from eagle3_mla.model.decoding.plain import DecoderSettings, PlainDecoder, Request
from eagle3_mla.model.decoding.recording import RecordingDecoder
from eagle3_mla.model.decoding.sampling import Sampling
from eagle3_mla.model.decoding.scheduler import Reply, generate, generate_all
from eagle3_mla.model.devices import DTYPES, default_device, describe_device, inference_dtype
from eagle3_mla.model.machine import NO_MEMORY, Machine
from eagle3_mla.model.target.config import TargetConfig
from eagle3_mla.model.target.loading import load_target
from eagle3_mla.recipe.schema import Recipe

_PROMPT_TOP_K = 40
_PROMPT_BATCHES = 4  # prompts are written this many batches ahead of their answers
_WAITING_BATCHES = 32  # this many batches may wait for a decoder at their temperature


def batch_size_that_fits(run: RunInputs, aux_layers: Sequence[int] = (), has_images: bool = False) -> int:
    """Return the batch size that fits beside the target, and its tower if needed. No weight is read."""
    recipe = run.recipe
    config = run.target.config
    device = default_device()
    dtype = inference_dtype(recipe.target.dtype, device)
    machine = Machine.here(device)
    obstacle = decoding_obstacle(config, dtype, [machine])
    if not obstacle:
        length = _lengths(recipe, config)[1]
        states = len(recorded_layers(aux_layers, config.layers)) * config.hidden_size if aux_layers else 0
        recorded_bytes = states * DTYPES[recipe.capture.dtype].itemsize
        tower = run.target.vision_tower(device, dtype) if has_images else None
        reserved = tower.memory() if tower else NO_MEMORY
        if rows := cache_rows_that_fit(config, dtype, machine, length, recorded_bytes, reserved):
            return min(rows, recipe.data.regenerate.batch_size)
        taking = "its weights and its vision tower" if tower else "its weights"
        obstacle = f"{taking} leave no room for {length:,} tokens (data.max_length plus max_new_tokens)"
    raise UserError(
        f"The target {recipe.target.model} cannot write answers here: {obstacle}. Serve it with vLLM or "
        "SGLang, and set data.regenerate.backend=server and data.regenerate.url."
    )


def _lengths(recipe: Recipe, config: TargetConfig) -> tuple[int, int]:
    """Return the longest prompt that could be trained on, and its length with the longest answer."""
    prompt = min(recipe.data.max_length, config.max_positions) - 1
    return prompt, min(prompt + recipe.data.regenerate.max_new_tokens, config.max_positions)


def answer_locally(
    run: RunInputs,
    replays: Iterator[Replay],
    finish: Callable[[Replay], None],
    aux_layers: Sequence[int],
    has_images: bool,
    on_image: Callable[[], object],
) -> None:
    """Answer the conversations with the local target.

    With `aux_layers`, the states of every answer are recorded. `on_image` is called whenever the vision tower
    has run, which for a whole batch comes before any of its answers.
    """
    engine = _Engine(run, finish, aux_layers, has_images, on_image)
    try:
        for needs_prompt, group in itertools.groupby(replays, lambda replay: replay.needs_prompt):
            if not needs_prompt:
                engine.write_replies(group)
                continue
            while window := list(itertools.islice(group, _PROMPT_BATCHES * engine.batch_size)):
                engine.write_prompts(window)
                engine.write_replies(iter(window))
    finally:
        if engine.recorder:
            engine.recorder.flush()


class _Engine:
    def __init__(
        self,
        run: RunInputs,
        finish: Callable[[Replay], None],
        aux_layers: Sequence[int],
        has_images: bool,
        on_image: Callable[[], object],
    ) -> None:
        recipe = run.recipe
        writer = run.encoder.writer
        settings = recipe.data.regenerate
        self._settings = settings
        self._writer = writer
        self._template = writer.template
        self._journal_row = finish
        self._seed = recipe.seed
        self._encoder = run.encoder
        self.batch_size = batch_size_that_fits(run, aux_layers, has_images)
        if self.batch_size < settings.batch_size:
            say(f"Memory holds {self.batch_size} conversations at once. Lower data.max_length for more.")
        say(f"Regeneration: the target answers on {describe_device(default_device())}.")
        dequantize = should_dequantize_here(run.target.config, recipe.target.dtype)
        self._target = load_target(run.target, recipe.target.dtype, dequantize=dequantize)
        if self._target.tower:
            self._target.tower.on_image = on_image
        self.recorder = None
        if aux_layers:
            feature_settings = FeatureSettings.of(recipe, run.target, aux_layers, self._target.device)
            self.recorder = Recorder(recipe.recording_dir, feature_settings, recipe.capture.shard_tokens)
        self._stops = run.stop_tokens + self._tokens(writer.ending)
        if self._template.call_form.writes_calls:
            self._stops += self._tokens(writer.call_ending)
        self._longest_prompt, self._length = _lengths(recipe, self._target.config)

    def write_prompts(self, replays: list[Replay]) -> None:
        """Generate the self prompts.

        The target is started after the user's header and an opening, and writes what a user might.
        """
        stops = self._stops + self._tokens(self._writer.question_ending)
        sampling = Sampling(1.0, top_k=_PROMPT_TOP_K, seed=self._seed)
        while waiting := [replay for replay in replays if replay.needs_prompt and not replay.finished]:
            requests = [self._prompt_request(replay) for replay in waiting]
            length = max(len(request.prompt) + request.max_new_tokens for request in requests)
            settings = DecoderSettings(min(self.batch_size, len(waiting)), length, stops, sampling)
            rounds = CudaGraphRounds.best(PlainDecoder(self._target, settings))
            # In order, so that the batch does not decide which of two equal prompts is the repeat.
            for reply in generate_all(rounds.decoder, requests, rounds):
                text = self._continuation(reply)
                ending = self._writer.question_ending
                ended = reply.stopped or ending in text
                waiting[reply.index].add_prompt(self._writer.question_in(text), ended)
            del rounds  # before the next decoder takes its memory

    def _prompt_request(self, replay: Replay) -> Request:
        start = self._template.encode(self._writer.before_question + replay.opening)
        return Request(start, replay.prompt_tokens, _random_stream(replay, replay.prompt_attempts))

    def write_replies(self, replays: Iterator[Replay]) -> None:
        """Generate the replies.

        A decoder has one temperature, so the requests of the others wait for theirs.
        """
        waiting: dict[Sampling, deque[Replay]] = defaultdict(deque)

        def at(sampling: Sampling) -> Iterator[Replay]:
            yield from waiting.pop(sampling)
            for replay in replays:
                if replay.finished or self._sampling_of(replay) == sampling:
                    yield replay
                    continue
                waiting[self._sampling_of(replay)].append(replay)
                if sum(map(len, waiting.values())) >= _WAITING_BATCHES * self.batch_size:
                    return

        for first in replays:
            waiting[self._sampling_of(first)].append(first)
            while waiting:
                commonest = max(waiting, key=lambda sampling: len(waiting[sampling]))
                self._write_replies_at(commonest, at(commonest))

    def _sampling_of(self, replay: Replay) -> Sampling:
        own = self._settings.usual_sampling | replay.sampling
        return Sampling(own["temperature"], own["top_p"], seed=self._seed)

    def _write_replies_at(self, sampling: Sampling, replays: Iterator[Replay]) -> None:
        decoder = self._reply_decoder(sampling)
        rounds = CudaGraphRounds.best(decoder)
        next_turns: deque[Replay] = deque()
        while True:
            running: dict[int, Replay] = {}
            for reply in generate(decoder, self._requests(next_turns, replays, running), rounds):
                replay = running.pop(reply.index)
                self._add_reply(replay, reply)
                if self.recorder and isinstance(decoder, RecordingDecoder):
                    self.recorder.add(
                        replay.index,
                        [*reply.request.prompt, *reply.tokens],
                        decoder.released,
                        decoder.released_vectors,
                    )
                if replay.finished:
                    self._finish(replay)
                else:
                    next_turns.append(replay)
            if not next_turns:
                return

    def _finish(self, replay: Replay) -> None:
        self._journal_row(replay)
        if self.recorder:
            self.recorder.finish(replay.index)

    def _reply_decoder(self, sampling: Sampling) -> PlainDecoder:
        settings = DecoderSettings(self.batch_size, self._length, self._stops, sampling)
        if not self.recorder:
            return PlainDecoder(self._target, settings)
        kept = self.recorder.settings
        layers = recorded_layers(kept.aux_layers, self._target.config.layers)
        return RecordingDecoder(self._target, settings, layers, DTYPES[kept.dtype])

    def _requests(
        self, next_turns: deque[Replay], fresh: Iterator[Replay], running: dict[int, Replay]
    ) -> Iterator[Request]:
        """Yield the decoder's requests.

        Conversations that have begun go first, so that few are unfinished when a run is stopped.
        """
        numbers = itertools.count()
        while replay := next_turns.popleft() if next_turns else next(fresh, None):
            try:
                request = None if replay.finished else self._request(replay)
            except BadRow as error:
                request = None
                replay.fail(error)
            if request:
                running[next(numbers)] = replay
                yield request
            else:
                self._finish(replay)

    def _request(self, replay: Replay) -> Request:
        asked = Conversation(tuple(replay.history), replay.tools)
        prompt = self._encoder.in_mode(replay.served).prompt(asked, self._length)
        if len(prompt) > self._longest_prompt:
            raise BadRow("prompt too long", f"{len(prompt)} tokens, and {self._longest_prompt} fit")
        new_tokens = min(self._settings.max_new_tokens, self._length - len(prompt))
        stream = _random_stream(replay, PROMPT_ATTEMPTS + replay.answers)
        return Request(prompt, new_tokens, stream, asked.images)

    def _add_reply(self, replay: Replay, reply: Reply) -> None:
        writer = self._encoder.in_mode(replay.served).writer
        opened = opens_thinking(self._template.decode(reply.request.prompt[-16:]))
        text = (THINK_OPEN if opened else "") + self._text(reply)
        text = text.removeprefix(writer.lead) if writer.lead.isspace() else text
        generated = GeneratedTokens(tuple(reply.tokens), writer.ids_digest)
        message = Message("assistant", text, cut_off=not reply.stopped, generated=generated)
        replay.add_reply(*lift_recorded_calls(split_inline_reasoning(message), replay, writer))

    def _text(self, reply: Reply) -> str:
        return self._template.decode(reply.tokens[:-1] if reply.stopped else reply.tokens)

    def _continuation(self, reply: Reply) -> str:
        """Return the reply's text, decoded after its prompt.

        Decoded alone, a reply would lose its first space under some tokenizers.
        """
        start = list(reply.request.prompt)
        whole = self._text(replace(reply, tokens=[*start, *reply.tokens]))
        return whole[len(self._template.decode(start)) :]

    def _tokens(self, marker: str) -> tuple[int, ...]:
        """Return the id of `marker` if it is a single special token, and otherwise nothing."""
        ids = self._template.encode_continuation(marker.strip())
        return tuple(ids) if len(ids) == 1 and marker.strip() in self._template.markers else ()


def _random_stream(replay: Replay, step: int) -> int:
    """Return the id of a draw's random stream.

    Each draw has random numbers of its own, so an answer is the same in any batch and after a resume.
    """
    return replay.index << 20 | step


def lift_recorded_calls(reply: Message, replay: Replay, writer: ReplyWriter) -> tuple[Message, bool]:
    """Turn the end of a reply into tool calls if it spells those that the original conversation made.

    Also returns whether the reply makes some other call.

    No parser for each model's calls is needed: the template says how the recorded ones would be written.
    """
    if not writer.template.call_form.writes_calls:
        return reply, False
    for calls in _spellings(replay.recorded_calls) if replay.recorded_calls else ():
        numbered = writer.template.history([*replay.history, replace(CALL, tool_calls=calls)])[-1]
        try:
            written = writer.calls(numbered).strip()
        except BadRow:
            continue
        if reply.content.rstrip().endswith(written):
            content = reply.content.rstrip().removesuffix(written).rstrip("\n")
            return replace(reply, content=content, tool_calls=calls), False
    opener = re.match(r"<[^<>]+>|\[[A-Z_]+\]", writer.calls(CALL).strip())
    return reply, bool(opener and opener[0] in reply.content)


def _spellings(calls: tuple[ToolCall, ...]) -> Iterator[tuple[ToolCall, ...]]:
    yield calls
    for separators in ((", ", ": "), (",", ":")):
        texts = [json.dumps(parsed_arguments(c), ensure_ascii=False, separators=separators) for c in calls]
        yield tuple(replace(call, arguments=text) for call, text in zip(calls, texts, strict=True))
