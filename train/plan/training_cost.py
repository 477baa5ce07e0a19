"""What training a head takes in arithmetic and in memory, from its config alone."""

import math
import re
from dataclasses import dataclass, replace

import torch

from eagle3_mla.data.batches.long_contexts import MAX_DISTRACTORS
from eagle3_mla.data.batches.schedule import steps_in_epoch, steps_in_run
from eagle3_mla.data.features.size import TOKEN_BYTES, FeatureSize
from eagle3_mla.model.cost.rates import Work
from eagle3_mla.model.cost.stages import StageWork
from eagle3_mla.model.devices import DTYPES
from eagle3_mla.model.heads.config import HeadConfig
from eagle3_mla.model.heads.kinds import build_head, kind_of
from eagle3_mla.model.machine import Memory
from eagle3_mla.recipe import Recipe
from eagle3_mla.train.first_weights.fitting import (
    MAX_CACHED_NUMBERS,
    caches_packs,
    fitting_steps,
    wants_fitted_start,
)
from eagle3_mla.train.first_weights.head import is_trained
from eagle3_mla.train.plan.data_size import Amount, ExpectedData
from eagle3_mla.train.plan.hardware import NODE_GPUS
from eagle3_mla.train.plan.method_costs import ActivationBytes, MethodCost, RowFlops, method_cost
from eagle3_mla.train.step.chunked_loss import CHUNK_LOGITS
from eagle3_mla.train.step.feed import ARENA_GROWTH
from eagle3_mla.train.step.optimizers import role
from eagle3_mla.train.step.pack_loss import objective_of

_GRADIENT_BYTES = 16  # for each trained weight and step: its gradient is zeroed, measured and clipped
# Held for each logit in a chunk of the loss: the draft's, its float32 copy, the target's and the gradient.
_LOGIT_BYTES = {"kl": 12, "lk_likelihood": 22, "lk_hybrid": 22, "ce_l1": 22, "e2e_tv": 26}


@dataclass(frozen=True)
class TrainingCost:
    recipe: Recipe
    head: HeadConfig
    data: ExpectedData
    shapes: dict[str, torch.Size]  # of each parameter

    @classmethod
    def of(cls, recipe: Recipe, head: HeadConfig, data: ExpectedData) -> "TrainingCost":
        with torch.device("meta"):
            model = build_head(head, torch.empty(head.vocab_size, head.hidden_size))
        return cls(recipe, head, data, {name: weight.shape for name, weight in model.named_parameters()})

    @property
    def sizes(self) -> dict[str, int]:
        return {name: shape.numel() for name, shape in self.shapes.items()}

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
    def _frozen_experts(self) -> int:
        return self.experts if self.recipe.draft.freeze_experts else 0

    @property
    def stored(self) -> int:
        """The parameters in the head's files. The other kinds share the target's output head."""
        return self.parameters - (0 if kind_of(self.head).own_output_head else self.sizes["lm_head.weight"])

    def weight_bytes(self, dtype: torch.dtype) -> int:
        """Return the bytes of the head's weights.

        Frozen experts are held in the compute `dtype`, and all else in float32.
        """
        return 4 * self.parameters - (4 - dtype.itemsize) * self._frozen_experts

    @property
    def steps(self) -> int:
        return steps_in_run(self.recipe, self.steps_per_epoch)

    @property
    def steps_per_epoch(self) -> int:
        return steps_in_epoch(self.labels_per_epoch, self._samples, self.recipe.train.batch_labels)

    @property
    def labels_per_epoch(self) -> float:
        span = self.recipe.train.span_labels
        data = self.data
        if span and data.store is not None:
            return int(data.store["train"].labels.clip(max=span).sum())
        if span and data.sample:
            kept = data.sample.total(data.sample.labels.clip(max=span)) / data.sample.total(
                data.sample.labels
            )
            return data.train.labels * kept
        return min(data.train.labels, (span or math.inf) * self._samples)

    @property
    def _samples(self) -> int:
        return max(round(self.data.train.tokens / self.data.mean_length), 1)

    @property
    def optimizer_bytes(self) -> int:
        """The bytes of the optimizer's state. Muon keeps one moment, and AdamW two."""
        trained = (name for name in self.shapes if is_trained(name, self.recipe.draft))
        return sum(self.shapes[name].numel() * (4 if self._has_muon(name) else 8) for name in trained)

    def _has_muon(self, name: str) -> bool:
        return self.recipe.train.optimizer == "muon" and role(name, self.shapes[name]) == "matrix"

    @property
    def _method(self) -> MethodCost:
        return method_cost(self.head, self.recipe.train)

    def checkpoint_bytes(self, dtype: torch.dtype) -> int:
        """Return the bytes of the checkpoints that are kept at the end.

        The best one is one more, if it is not among them.
        """
        settings = self.recipe.train
        kept = min(math.ceil(self.steps / settings.save_every), settings.keep_checkpoints)
        return kept * (self.weight_bytes(dtype) - 4 * (self.parameters - self.stored) + self.optimizer_bytes)

    def head_bytes(self, table_bytes: int, quantized: bool) -> int:
        """Return the bytes of `head/`.

        `table_bytes` is the size of the target's embedding. An MTP layer is `quantized` as it is.
        """
        kind = kind_of(self.head)
        export_dtype = DTYPES[self.recipe.train.export_dtype]
        width = 1 if quantized and kind.exported_like_target else export_dtype.itemsize
        return self.stored * width + table_bytes * kind.exported_tables

    def memory(self, dtype: torch.dtype, ranks: int, on_gpu: bool) -> Memory:
        """Return a rank's peak memory.

        It assumes DDP, which takes the most, and the plain kernels, to which `auto` may fall back.
        """
        head = self.head
        settings = self.recipe.train
        width = dtype.itemsize
        table = head.vocab_size * head.hidden_size
        # The target's two tables are the head's embedding, as stored, and the teacher's output head.
        held = (
            self.weight_bytes(dtype) + 4 * self.trained + self.optimizer_bytes / ranks + table * (2 + width)
        )
        step = self._step(ranks)
        packs = self._packs(ranks)
        rows = max(step.labels / packs, min(self.data.longest, settings.pack_rows, step.labels))
        tokens = max(step.tokens / packs, self.data.longest) + self._distractors
        chunk = min(
            CHUNK_LOGITS["cuda" if on_gpu else "cpu"], rows * self._method.loss_rows * head.draft_vocab_size
        )
        logits = chunk * max(_LOGIT_BYTES[loss] for loss in settings.losses)
        frozen = self._frozen_experts
        # Copies in the compute type live for the whole step. Trained experts and a trained output head get a
        # gradient of their own before it is added to the step's sum.
        copies = 0 if dtype == torch.float32 else (self.parameters - frozen) * width
        copies += 4 * (self.experts - frozen) + 8 * self._trained_output_head
        update = 16 * max(
            size for name, size in self.sizes.items() if not re.search("lm_head|.experts[.]", name)
        )
        working = max(copies + self._activations(tokens, rows, width) + logits, update)
        # The host also holds the target's two tables.
        return Memory(held + working, table * (4 if on_gpu else 2) + self.host_buffers(dtype, ranks, on_gpu))

    def host_buffers(self, dtype: torch.dtype, ranks: int, on_gpu: bool) -> float:
        """Return a rank's bytes for the packs of two steps, and its share of a checkpoint being written."""
        # The first rank's copy of the weights and of the optimizer's state is counted against its node.
        saving = 2 * self.weight_bytes(dtype) + self.optimizer_bytes if on_gpu else 0
        return self._pack_buffers(ranks) + saving / min(ranks, NODE_GPUS)

    def fitting_memory(self, dtype: torch.dtype, ranks: int, on_gpu: bool) -> Memory:
        """Return what a rank holds during the fitted start, without the fit's own matrices."""
        table = self.head.vocab_size * self.head.hidden_size
        held = self.weight_bytes(dtype) + table * (2 + dtype.itemsize)
        return Memory(
            held, table * (4 if on_gpu else 2) + self._pack_buffers(ranks) + self.cached_bytes / ranks
        )

    @property
    def cached_bytes(self) -> float:
        """The bytes of the packs that the fitted start keeps on all hosts together."""
        head = self.head
        if not (wants_fitted_start(self.recipe) and caches_packs(head)):
            return 0
        step = self._step(ranks=1)
        states = len(head.aux_layers) * head.hidden_size
        within_budget = math.ceil(MAX_CACHED_NUMBERS / (step.tokens * (states + head.hidden_size)))
        read = fitting_steps(head, self.labels_per_epoch, self.steps_per_epoch)
        numbers = step.tokens * states + step.labels * head.hidden_size
        return min(read, within_budget, self.steps) * numbers * DTYPES[self.recipe.capture.dtype].itemsize

    def _pack_buffers(self, ranks: int) -> float:
        step = self._step(ranks)
        capture = self.recipe.capture
        # Packs hold the states as the store does, with the layers that only other heads read.
        layers = len({*self.head.aux_layers, *capture.aux_layers})
        size = FeatureSize.of(self.head.hidden_size, layers, capture.dtype, capture.fp8_aux)
        tokens = step.tokens + self._distractors
        packs = tokens * (size.per_token - TOKEN_BYTES) + step.labels * size.per_label
        sent = packs if ranks > 1 else 0  # to other ranks, from a window in host memory
        return 2 * ARENA_GROWTH * (packs + sent)

    def flops_per_epoch(self) -> float:
        """Return the operations of the forward and backward passes."""
        return self._arithmetic(Amount(self.data.train.tokens, self.labels_per_epoch)).flops

    def step_work(self, ranks: int, fused: bool) -> StageWork:
        """Return one rank's optimizer step. The exchange among ranks is left out."""
        head = self.head
        # Every rank casts all weights and clips all gradients, however small its share of the step is.
        work = Work(bytes=6 * self.parameters + _GRADIENT_BYTES * self.trained)
        work += self._arithmetic(self._step(ranks)) + self._update(fused) * (1 / ranks)
        passes = math.ceil(self._packs(ranks)) * head.layers * self._method.passes
        shape = head.attention
        return StageWork(
            self._method.stage, work, passes, head.hidden_size, shape.key_width, shape.value_width
        )

    def _step(self, ranks: int) -> Amount:
        """Return one rank's share of an optimizer step."""
        steps = self.steps_per_epoch * ranks
        return Amount(self.data.train.tokens / steps, self.labels_per_epoch / steps)

    def _packs(self, ranks: int) -> float:
        """Return the packs in a rank's step. A pack ends at whichever of its two limits it meets first."""
        settings = self.recipe.train
        step = self._step(ranks)
        return max(1, step.labels / settings.pack_rows, step.tokens / settings.pack_tokens)

    @property
    def _distractors(self) -> float:
        """The tokens that each pack takes from a step's other conversations, to simulate long contexts."""
        share = self.recipe.train.long_contexts
        return min(MAX_DISTRACTORS, (1 - share) * self._step(ranks=1).tokens) if share else 0

    @property
    def _trained_output_head(self) -> int:
        return self.sizes["lm_head.weight"] if is_trained("lm_head.weight", self.recipe.draft) else 0

    @property
    def _loss_vocabulary(self) -> float:
        """A sampled vocabulary also takes the distinct tokens of a step's text, estimated by Heaps' law."""
        distinct = self._step(ranks=1).tokens ** 0.8
        return min((self.recipe.train.sampled_vocabulary or math.inf) + distinct, self.head.draft_vocab_size)

    def _arithmetic(self, amount: Amount) -> Work:
        """Return the arithmetic of training on this much data.

        For each row a weight costs 2 forward, 2 for the row's gradient, and 2 for its own if trained.
        """
        head = self.head
        settings = self.recipe.train
        shape = self.head.attention
        again = 2 if settings.recompute else 0

        def cost(name: str) -> float:
            active = head.experts.active / head.experts.routed if head.experts and ".experts." in name else 1
            return self.sizes[name] * active * ((6 if is_trained(name, self.recipe.draft) else 4) + again)

        layers = sum(
            cost(name)
            for name in self.shapes
            if name != "fc.weight" and role(name, self.shapes[name]) != "table"
        )
        keys = sum(cost(name) for name in self.shapes if ".kv_" in name) / head.layers
        fc = cost("fc.weight")
        if kind_of(head).reads_aux_states:  # they need no gradient
            fc -= 2 * self.sizes["fc.weight"]
        per_token, per_label = self._method.products(RowFlops(fc, layers, keys), self._loss_vocabulary)
        logits = self._loss_vocabulary * head.hidden_size
        output = self._method.loss_rows * logits * (6 if self._trained_output_head else 4)
        objectives = (replace(objective_of(head, settings), loss=loss) for loss in settings.losses)
        whole = any(each.needs_whole_vocabulary for each in objectives) and not settings.sampled_vocabulary
        teacher = 2 * (head.vocab_size * head.hidden_size if whole else logits)
        token_queries, label_queries = self._method.queries()
        distractors = settings.long_contexts * self._distractors
        context = self.data.context + distractors
        if head.block:
            context = head.block.attended_tokens(context)
        pairs = amount.tokens * token_queries * (self.data.mean_length / 2 + distractors)
        pairs += amount.labels * label_queries * context
        packs = max(amount.labels / settings.pack_rows, amount.tokens / settings.pack_tokens)
        products = (amount.tokens + packs * self._distractors) * per_token + amount.labels * (
            per_label + output + teacher
        )
        return Work(products, (7 + again) * pairs * shape.heads * (shape.key_width + shape.value_width))

    def _update(self, fused: bool) -> Work:
        """Return Muon's products, for all ranks together."""
        work = Work()
        for name, shape in self.shapes.items():
            if is_trained(name, self.recipe.draft) and self._has_muon(name):
                short, long = sorted(shape[-2:])
                # The plain version has five rounds of three products. The fused one works on the Gram matrix.
                products = short**2 * (6 * long + 14 * short if fused else 20 * long + 10 * short)
                work += Work(products) * shape[:-2].numel()
        return work

    def _activations(self, tokens: float, rows: float, width: int) -> float:
        """Return what the backward pass needs of each token, and of each trained row at each TTT step."""
        head = self.head
        hidden = head.hidden_size
        keys = head.attention.heads * max(head.attention.key_width, head.attention.value_width)
        size = ActivationBytes(
            token=len(head.aux_layers) * hidden * (2 + width) + hidden * (8 + 2 * width),
            keys=3 * keys * width,
            row=hidden * (16 + 4 * width) + (3 * keys + 4 * head.intermediate_size) * width,
            row_keys=2 * keys * width,
        )
        held_tokens = tokens
        may_share = not (self.data.store or self.data.sample) or self.data.distinct_share < 1
        if may_share and self.data.longest > self.recipe.train.pack_tokens:
            held_tokens += self.recipe.train.pack_tokens
        return self._method.activations(size, tokens, held_tokens, rows)
