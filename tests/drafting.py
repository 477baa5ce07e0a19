"""A tiny target with a head trained on its greedy text, so that drafts are accepted and rejected."""

import functools
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from eagle3_mla.data.batches.packing import Span, build_pack
from eagle3_mla.data.capture.backends.resident import capture_resident
from eagle3_mla.data.stores.tokens import Sample
from eagle3_mla.model.decoding.plain import DecoderSettings, PlainDecoder, Request
from eagle3_mla.model.decoding.scheduler import generate_all
from eagle3_mla.model.head_files.folder import save_head
from eagle3_mla.model.heads.base import Head
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.model.target.loading import load_target
from eagle3_mla.model.target.model import Target
from eagle3_mla.recipe.train import TrainSettings
from eagle3_mla.serving_eval.speculation.decoder import SpeculativeDecoder, load_head_beside
from eagle3_mla.train.step.pack_loss import PackLoss
from tests.heads import random_head
from tests.tiny import tiny_tokenizer

CPU = torch.device("cpu")
QUESTIONS = ["a", "Why?", "Name a fish.", "Count to ten, please.", "one two", "x" * 40]
NEW_TOKENS = 24


@dataclass(frozen=True)
class Pair:
    folder: Path
    head_folder: Path
    target: Target
    head: Head  # the export, loaded again
    prompts: list
    answers: list  # the target's greedy ones, with no stop token
    features: list

    def plain(self, batch_size=1, **settings):
        return PlainDecoder(self.target, DecoderSettings(batch_size, 100, **settings))

    def speculative(self, shape, batch_size=1, **settings):
        return SpeculativeDecoder(self.target, self.head, shape, DecoderSettings(batch_size, 100, **settings))

    def requests(self):
        return [Request(prompt, NEW_TOKENS, index) for index, prompt in enumerate(self.prompts)]


@functools.cache
@torch.enable_grad()  # the first test to ask may have switched gradients off
def trained_pair(folder):
    checkpoint, tokenizer = ModelWeights(str(folder)), tiny_tokenizer()
    target = load_target(checkpoint, devices=[CPU])
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    replies = generate_all(
        PlainDecoder(target, DecoderSettings(8, 100)), [Request(p, NEW_TOKENS) for p in prompts]
    )
    samples = [
        Sample(np.array(prompt + reply.tokens, np.int32), np.arange(len(prompt) + NEW_TOKENS) >= len(prompt))
        for prompt, reply in zip(prompts, replies, strict=True)
    ]
    head = random_head(folder, 250)
    features = list(capture_resident(target, samples, head.config.aux_layers, 1000))
    pack = build_pack(features, [Span(index, 0, NEW_TOKENS - 1) for index in range(len(samples))], 3)
    # The output rows are sharpened, since a random target is too unsure to teach its greedy choice quickly.
    pack_loss = PackLoss(
        head, 10 * checkpoint.shared_tensors().lm_head, TrainSettings(dtype="float32", loss="kl"), CPU
    )
    optimizer = torch.optim.Adam(head.parameters(), 0.01)
    for _ in range(12):
        pack_loss(pack, torch.ones(3), torch.zeros(3))[0].backward()
        optimizer.step()
        optimizer.zero_grad()
    head_folder = folder.with_name(folder.name + "-head")
    save_head(head, head_folder, checkpoint, torch.float32)
    served = load_head_beside(head_folder, checkpoint, target)
    return Pair(folder, head_folder, target, served, prompts, [reply.tokens for reply in replies], features)
