"""Answering one request after another, without recording the same CUDA graphs again."""

import threading
from dataclasses import replace

import torch

from eagle3_mla.model.decoding.graphs import CudaGraphRounds
from eagle3_mla.model.decoding.plain import DecoderSettings, Request
from eagle3_mla.model.decoding.sampling import Sampling
from eagle3_mla.model.decoding.scheduler import Reply, generate_all
from eagle3_mla.model.heads.base import Head
from eagle3_mla.model.target.model import Target
from eagle3_mla.recipe.train import ImageInput
from eagle3_mla.serving_eval.speculation.decoder import SpeculativeDecoder
from eagle3_mla.serving_eval.speculation.tree_shape import TreeShape

MAX_DECODERS = 4  # each has a cache of its own
MIN_CACHE_TOKENS = 1024


class DecoderCache:
    """An LRU cache of decoders. A CUDA graph fixes the shape, the sampling and the cache's size."""

    def __init__(
        self, target: Target, head: Head, stop_tokens: tuple[int, ...], image_input: ImageInput | None = None
    ) -> None:
        self.target = target
        self.head = head
        self.stop_tokens = stop_tokens
        self.image_input = image_input
        self._cached: dict[tuple[TreeShape, Sampling], CudaGraphRounds] = {}  # the least recently used first
        self._lock = threading.Lock()

    def answer(self, request: Request, shape: TreeShape, sampling: Sampling) -> Reply:
        # Buffers that were made in inference mode could not be written outside it, in a later call.
        with self._lock, torch.inference_mode(False):
            rounds = self._rounds(len(request.prompt) + max(request.max_new_tokens, 1), shape, sampling)
            return generate_all(rounds.decoder, [request], rounds)[0]

    def _rounds(self, length: int, shape: TreeShape, sampling: Sampling) -> CudaGraphRounds:
        key = shape, replace(sampling, seed=0)  # the seed acts before the first round
        capacity = min(
            max(1 << (length - 1).bit_length(), MIN_CACHE_TOKENS), self.target.config.max_positions
        )
        rounds = self._cached.pop(key, None)
        if rounds is None or rounds.decoder.settings.max_length < capacity:
            rounds = None  # free the memory first
            self._cached = dict(list(self._cached.items())[1 - MAX_DECODERS :])
            settings = DecoderSettings(1, capacity, self.stop_tokens, sampling)
            decoder = SpeculativeDecoder(self.target, self.head, shape, settings, self.image_input)
            rounds = CudaGraphRounds.best(decoder)
        rounds.decoder.settings = replace(rounds.decoder.settings, sampling=sampling)
        self._cached[key] = rounds
        return rounds
