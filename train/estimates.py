"""What training a head costs, from its config alone."""

import math
from dataclasses import dataclass

import torch

from eagle3_mla.data.capture.memory import Memory
from eagle3_mla.data.expected import ExpectedData
from eagle3_mla.model.devices import DTYPES
from eagle3_mla.model.head import Head
from eagle3_mla.model.head_config import HeadConfig
from eagle3_mla.recipe import Recipe

_LOGIT_BYTES = 20  # of each logit in a chunk of the loss: the draft's and the target's, and the gradient
_CHUNK_LOGITS = {False: 1 << 22, True: 1 << 28}  # by whether it is on a GPU


@dataclass(frozen=True)
class TrainingCost:
    recipe: Recipe
    head: HeadConfig
    data: ExpectedData
    sizes: dict[str, int]  # the elements of each parameter

    @classmethod
    def of(cls, recipe: Recipe, head: HeadConfig, data: ExpectedData) -> "TrainingCost":
        with torch.device("meta"):
            model = Head(head, torch.empty(head.vocab_size, head.hidden_size))
        return cls(recipe, head, data, {name: weight.numel() for name, weight in model.named_parameters()})

    @property
    def parameters(self) -> int:
        return sum(self.sizes.values())

    @property
    def trained(self) -> int:
        return self.parameters - self.sizes["lm_head.weight"] * (self.recipe.draft.output_head == "frozen")

    @property
    def steps(self) -> int:
        settings = self.recipe.train
        return settings.steps or math.ceil(
            settings.epochs * self.steps_per_epoch * self.recipe.capture.passes
        )

    @property
    def steps_per_epoch(self) -> int:
        return max(round(self.data.train.labels / self.recipe.train.batch_labels), 1)

    @property
    def optimizer_bytes(self) -> int:
        """Muon keeps one moment, and AdamW two."""
        layer = self.parameters - self.sizes["lm_head.weight"]
        return 8 * self.trained - 4 * layer * (self.recipe.train.optimizer == "muon")

    @property
    def checkpoint_bytes(self) -> int:
        """Those that are kept at the end. The best one is one more, if it is not among them."""
        settings = self.recipe.train
        kept = min(math.ceil(self.steps / settings.save_every), settings.keep_checkpoints)
        return kept * (4 * self.parameters + self.optimizer_bytes)

    def head_bytes(self, embedding_bytes: int) -> int:
        return self.parameters * DTYPES[self.recipe.train.export_dtype].itemsize + embedding_bytes

    def memory(self, dtype: torch.dtype, ranks: int, on_gpu: bool) -> Memory:
        """Under DDP, which takes the most."""
        head, settings, width = self.head, self.recipe.train, dtype.itemsize
        table = head.vocab_size * head.hidden_size
        weights = 4 * (self.parameters + self.trained) + self.optimizer_bytes / ranks + table * (2 + width)
        step_rows = min(settings.batch_labels, self.data.train.labels) / ranks
        step_tokens = step_rows * self.data.train.tokens / self.data.train.labels
        # A pack ends at whichever of its two limits it meets first.
        share = min(1, settings.pack_rows / step_rows, settings.pack_tokens / step_tokens)
        rows = max(step_rows * share, min(self.data.longest, settings.pack_rows))
        tokens = max(step_tokens * share, self.data.longest)
        logits = min(_CHUNK_LOGITS[on_gpu], rows * settings.ttt_steps * head.draft_vocab_size) * _LOGIT_BYTES
        casts = self.parameters * width * (dtype != torch.float32)
        update = 16 * max(size for name, size in self.sizes.items() if name != "lm_head.weight")
        working = max(casts + self._activations(tokens, rows, width) + logits, update)
        # The host has the target's two tables mapped, two steps' features, and on a GPU a checkpoint's copy.
        features = 3 * step_tokens * (len(head.aux_layers) + 1) * head.hidden_size * 2
        saving = 4 * self.parameters + self.optimizer_bytes if on_gpu else 0
        return Memory(weights + working, table * 2 * (1 + on_gpu) + features + saving)

    def flops_per_epoch(self) -> float:
        """A trained weight costs 6 for each row: forward, and twice that backward. A frozen one costs 4."""
        head, data, shape = self.head, self.data.train, self.head.attention
        first = sum(size for name, size in self.sizes.items() if name.startswith("fc.") or ".kv_" in name)
        attention = 3 * shape.heads * (shape.key_width + shape.value_width) * self.data.mean_length
        each_step = 4 * self.parameters + 2 * self.trained - 6 * self.sizes["fc.weight"] + attention
        teacher = 2 * head.draft_vocab_size * head.hidden_size
        return 6 * first * data.tokens + data.labels * (self.recipe.train.ttt_steps * each_step + teacher)

    def _activations(self, tokens: float, rows: float, width: int) -> float:
        """What the backward pass needs of every token once, and of every trained row at each TTT step."""
        head, settings, shape = self.head, self.recipe.train, self.head.attention
        hidden, keys = head.hidden_size, shape.heads * max(shape.key_width, shape.value_width)
        inputs = len(head.aux_layers) * hidden
        per_token = inputs * (8 + width) + hidden * (16 + 3 * width)
        per_row = hidden * (28 + 5 * width) + (5 * keys + 4 * head.intermediate_size) * width
        first_keys = tokens * 4 * keys * width  # keys and values, and their gradients
        if settings.recompute:
            kept = tokens * (2 * inputs + 4 * hidden) + rows * settings.ttt_steps * (
                8 * hidden + 2 * keys * width
            )
            return first_keys + kept + max(min(tokens, 4096) * per_token, rows * per_row)
        return first_keys + tokens * per_token + rows * settings.ttt_steps * per_row
