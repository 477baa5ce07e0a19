"""What training a head costs, from its config alone."""

import math
import re
from dataclasses import dataclass

import torch

from eagle3_mla.data.batches.schedule import steps_in_epoch, steps_in_run
from eagle3_mla.model.devices import DTYPES
from eagle3_mla.model.heads.config import HeadConfig
from eagle3_mla.model.heads.kinds import build_head, kind_of
from eagle3_mla.model.machine import Memory
from eagle3_mla.recipe import Recipe
from eagle3_mla.train.first_weights.head import is_trained
from eagle3_mla.train.plan.data_size import ExpectedData
from eagle3_mla.train.step.chunked_loss import CHUNK_LOGITS

_LOGIT_BYTES = 20  # of each logit in a chunk of the loss: the draft's and the target's, and the gradient


@dataclass(frozen=True)
class TrainingCost:
    recipe: Recipe
    head: HeadConfig
    data: ExpectedData
    sizes: dict[str, int]  # the elements of each parameter

    @classmethod
    def of(cls, recipe: Recipe, head: HeadConfig, data: ExpectedData) -> "TrainingCost":
        with torch.device("meta"):
            model = build_head(head, torch.empty(head.vocab_size, head.hidden_size))
        return cls(recipe, head, data, {name: weight.numel() for name, weight in model.named_parameters()})

    @property
    def parameters(self) -> int:
        return sum(self.sizes.values())

    @property
    def trained(self) -> int:
        return sum(size for name, size in self.sizes.items() if is_trained(name, self.recipe.draft))

    @property
    def experts(self) -> int:
        """The parameters of the routed experts."""
        return sum(size for name, size in self.sizes.items() if ".experts." in name)

    @property
    def stored(self) -> int:
        """The parameters in the head's files. The other kinds share the target's output head."""
        return self.parameters - self.sizes["lm_head.weight"] * (not kind_of(self.head).own_output_head)

    def weight_bytes(self, dtype: torch.dtype) -> int:
        """Frozen experts are held in the compute `dtype`, and all else in float32."""
        return 4 * self.parameters - (4 - dtype.itemsize) * self.experts * self.recipe.draft.freeze_experts

    @property
    def steps(self) -> int:
        return steps_in_run(self.recipe, self.steps_per_epoch)

    @property
    def steps_per_epoch(self) -> int:
        return steps_in_epoch(self.labels_per_epoch, self._samples, self.recipe.train.batch_labels)

    @property
    def labels_per_epoch(self) -> float:
        span, data = self.recipe.train.span_labels, self.data
        if span and data.store is not None:
            return int(data.store["train"].labels.clip(max=span).sum())
        return min(data.train.labels, (span or math.inf) * self._samples)

    @property
    def _samples(self) -> int:
        return max(round(self.data.train.tokens / self.data.mean_length), 1)

    @property
    def optimizer_bytes(self) -> int:
        """Muon keeps one moment, and AdamW two."""
        layer = self.trained - self.sizes["lm_head.weight"] * (self.recipe.draft.output_head != "frozen")
        return 8 * self.trained - 4 * layer * (self.recipe.train.optimizer == "muon")

    def checkpoint_bytes(self, dtype: torch.dtype) -> int:
        """Those that are kept at the end. The best one is one more, if it is not among them."""
        settings = self.recipe.train
        kept = min(math.ceil(self.steps / settings.save_every), settings.keep_checkpoints)
        return kept * (self.weight_bytes(dtype) - 4 * (self.parameters - self.stored) + self.optimizer_bytes)

    def head_bytes(self, table_bytes: int, quantized: bool) -> int:
        """`table_bytes` is the size of the target's embedding. An MTP layer is `quantized` as it is."""
        kind, export_dtype = kind_of(self.head), DTYPES[self.recipe.train.export_dtype]
        width = 1 if quantized and kind.exported_like_target else export_dtype.itemsize
        return self.stored * width + table_bytes * kind.exported_tables

    def memory(self, dtype: torch.dtype, ranks: int, on_gpu: bool) -> Memory:
        """Under DDP, which takes the most."""
        head, settings, width = self.head, self.recipe.train, dtype.itemsize
        table = head.vocab_size * head.hidden_size
        weights = (
            self.weight_bytes(dtype) + 4 * self.trained + self.optimizer_bytes / ranks + table * (2 + width)
        )
        step_rows = min(settings.batch_labels, self.data.train.labels) / ranks
        step_tokens = step_rows * self.data.train.tokens / self.data.train.labels
        # A pack ends at whichever of its two limits it meets first.
        share = min(1, settings.pack_rows / step_rows, settings.pack_tokens / step_tokens)
        rows = max(step_rows * share, min(self.data.longest, settings.pack_rows))
        tokens = max(step_tokens * share, self.data.longest)
        logits = (
            min(CHUNK_LOGITS["cuda" if on_gpu else "cpu"], rows * settings.ttt_steps * head.draft_vocab_size)
            * _LOGIT_BYTES
        )
        frozen = self.experts * self.recipe.draft.freeze_experts
        casts = (self.parameters - frozen) * width * (dtype != torch.float32)
        casts += 4 * (self.experts - frozen)  # a TTT step stacks a gradient of its own for trained experts
        casts += (self.experts - frozen) * width * (settings.ttt_steps - 1) * (dtype != torch.float32)
        update = 16 * max(
            size for name, size in self.sizes.items() if not re.search("lm_head|.experts[.]", name)
        )
        working = max(casts + self._activations(tokens, rows, width) + logits, update)
        # The host has the target's two tables mapped, two steps' features, and on a GPU a checkpoint's copy.
        features = 3 * step_tokens * (len(head.aux_layers) + 1) * head.hidden_size * 2
        saving = 2 * self.weight_bytes(dtype) + self.optimizer_bytes if on_gpu else 0
        return Memory(weights + working, table * 2 * (1 + on_gpu) + features + saving)

    def flops_per_epoch(self) -> float:
        """A trained weight costs 6 for each row: forward, and twice that backward. A frozen one costs 4."""
        head, data, shape = self.head, self.data.train, self.head.attention
        first = sum(size for name, size in self.sizes.items() if name.startswith("fc.") or ".kv_" in name)
        attention = 3 * shape.heads * (shape.key_width + shape.value_width) * self.data.mean_length
        each_step = 4 * self.parameters + 2 * self.trained + attention * head.layers
        if kind_of(head).reads_aux_states:  # then `fc` runs once for a token, not at every step
            each_step -= 6 * self.sizes["fc.weight"]
        if head.experts:
            idle = self.experts - self.experts * head.experts.active // head.experts.routed
            each_step -= idle * (4 if self.recipe.draft.freeze_experts else 6)
        inner = (each_step - 4 * self.sizes["lm_head.weight"]) * (head.layers - 1) / head.layers
        # A step's own text adds its distinct tokens to a sample. Heaps' law gives about their number.
        distinct = (min(self.recipe.train.batch_labels, data.labels) * data.tokens / data.labels) ** 0.8
        computed = min((self.recipe.train.sampled_vocabulary or math.inf) + distinct, head.draft_vocab_size)
        per_weight = 6 if is_trained("lm_head.weight", self.recipe.draft) else 4
        each_step -= per_weight * (head.draft_vocab_size - computed) * head.hidden_size
        teacher = 2 * computed * head.hidden_size
        each_label = self.recipe.train.ttt_steps * each_step + teacher
        return (6 * first + inner) * data.tokens + self.labels_per_epoch * each_label

    def _activations(self, tokens: float, rows: float, width: int) -> float:
        """What the backward pass needs of every token once, and of every trained row at each TTT step."""
        head, settings, shape = self.head, self.recipe.train, self.head.attention
        hidden, keys = head.hidden_size, shape.heads * max(shape.key_width, shape.value_width)
        inputs = len(head.aux_layers) * hidden
        per_token = inputs * (8 + width) + hidden * (16 + 3 * width)
        per_row = hidden * (28 + 5 * width) + (5 * keys + 4 * head.intermediate_size) * width
        per_token, per_row = per_token + per_row * (head.layers - 1), per_row * head.layers
        first_keys = tokens * 4 * keys * width * head.layers  # keys and values, and their gradients
        if settings.recompute:
            kept = tokens * (2 * inputs + 4 * hidden) + rows * settings.ttt_steps * (
                8 * hidden + 2 * keys * width
            )
            return first_keys + kept + max(min(tokens, 4096) * per_token, rows * per_row)
        return first_keys + tokens * per_token + rows * settings.ttt_steps * per_row
