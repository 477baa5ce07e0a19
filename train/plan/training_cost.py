"""What training a head costs, from its config alone.

Its time is the cost model in closed form. tests/benchmarks/test_cost_model.py holds it, and the memory,
to the traced code.
"""

import math
import re
from dataclasses import dataclass, replace

import torch

from eagle3_mla.data.batches.schedule import steps_in_epoch, steps_in_run
from eagle3_mla.model.devices import DTYPES
from eagle3_mla.model.heads.config import HeadConfig
from eagle3_mla.model.heads.kinds import build_head, kind_of
from eagle3_mla.model.machine import Memory
from eagle3_mla.recipe import Recipe
from eagle3_mla.train.first_weights.head import is_trained
from eagle3_mla.train.plan.data_size import Amount, ExpectedData
from eagle3_mla.train.plan.hardware import NODE_GPUS
from eagle3_mla.train.plan.rates import PINNED_COPY_SPEED, Work, attention_rate
from eagle3_mla.train.step.chunked_loss import CHUNK_LOGITS
from eagle3_mla.train.step.feed import ARENA_GROWTH
from eagle3_mla.train.step.optimizers import role
from eagle3_mla.train.step.pack_loss import objective_of


@dataclass(frozen=True)
class _Traffic:
    """The bytes that all but products and attention move, forward and backward, in bfloat16.

    Each is for one number of the width that it names. They were read off `make bench-model`'s traces.
    """

    token_hidden: int  # for every token, once
    token_keys: int
    row_hidden: int  # for every trained row, at each TTT step
    row_keys: int
    row_intermediate: int
    row_logits: int
    muon_weight: int
    pack_launches: int  # for each TTT step and layer
    sample_launches: int
    block_score: int  # for each attention score of a block head
    context_hidden: int = 12  # for every token, in each further layer of a block head


_FUSED = _Traffic(64, 30, 125, 38, 16, 7, muon_weight=31, pack_launches=100, sample_launches=0, block_score=0)
_PLAIN = _Traffic(
    197, 100, 440, 250, 36, 53, muon_weight=103, pack_launches=210, sample_launches=22, block_score=220
)
_ADAMW_BYTES = 28  # for each weight: it reads the gradient, and reads and writes the weight and two moments
_GRADIENT_BYTES = 16  # for each trained weight and step: its gradient is zeroed, measured and clipped
_CONVOLUTION_BYTES = 44  # what the four plain convolutions of a layer keep, for each number of a row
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
        trained = (name for name in self.shapes if is_trained(name, self.recipe.draft))
        return sum(self.shapes[name].numel() * (4 if self._has_muon(name) else 8) for name in trained)

    def _has_muon(self, name: str) -> bool:
        return self.recipe.train.optimizer == "muon" and role(name, self.shapes[name]) == "matrix"

    @property
    def _rows(self) -> float:
        """That go through the layers for each label."""
        block, settings = self.head.block, self.recipe.train
        return block.rows(block.drafts) / settings.anchor_every if block else settings.ttt_steps

    @property
    def _loss_rows(self) -> float:
        """That get logits for each label. A block head's are the slots of `DraftsByLabel`."""
        block, every = self.head.block, self.recipe.train.anchor_every
        return math.ceil(block.drafts / every) * min(block.drafts / every, 1) if block else self._rows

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
        """Under DDP, which takes the most, and with the plain kernels, to which `auto` may fall back."""
        head, settings, width = self.head, self.recipe.train, dtype.itemsize
        table = head.vocab_size * head.hidden_size
        # The target's two tables are the head's embedding, as stored, and the teacher's output head.
        held = (
            self.weight_bytes(dtype) + 4 * self.trained + self.optimizer_bytes / ranks + table * (2 + width)
        )
        step, packs = self._step(ranks), self._packs(ranks)
        rows = max(step.labels / packs, min(self.data.longest, settings.pack_rows, step.labels))
        tokens = max(step.tokens / packs, self.data.longest)
        chunk = min(CHUNK_LOGITS["cuda" if on_gpu else "cpu"], rows * self._loss_rows * head.draft_vocab_size)
        logits = chunk * max(_LOGIT_BYTES[loss] for loss in settings.losses)
        frozen = self.experts * self.recipe.draft.freeze_experts
        # Copies in the compute type live for the whole step. Trained experts and a trained output head get a
        # gradient of their own before it is added to the step's sum.
        copies = (self.parameters - frozen) * width * (dtype != torch.float32)
        copies += 4 * (self.experts - frozen) + 8 * self._trained_output_head
        update = 16 * max(
            size for name, size in self.sizes.items() if not re.search("lm_head|.experts[.]", name)
        )
        working = max(copies + self._activations(tokens, rows, width) + logits, update)
        # The host also holds the target's two tables.
        return Memory(held + working, table * 2 * (1 + on_gpu) + self.host_buffers(dtype, ranks, on_gpu))

    def host_buffers(self, dtype: torch.dtype, ranks: int, on_gpu: bool) -> float:
        """Return a rank's bytes for the packs of two steps, and its share of a checkpoint being written."""
        step = self._step(ranks)
        packs = (step.tokens * len(self.head.aux_layers) + step.labels) * self.head.hidden_size * 2
        sent = packs if ranks > 1 else 0  # to other ranks, from a window in host memory
        # The first rank's copy of the weights and of the optimizer's state is counted against its node.
        saving = 2 * self.weight_bytes(dtype) + self.optimizer_bytes if on_gpu else 0
        return 2 * ARENA_GROWTH * (packs + sent) + saving / min(ranks, NODE_GPUS)

    def flops_per_epoch(self) -> float:
        """Of the forward and backward passes."""
        return self._arithmetic(Amount(self.data.train.tokens, self.labels_per_epoch)).flops

    def step_seconds(self, dtype: torch.dtype, ranks: int, fused: bool) -> float:
        """Of an optimizer step on a GPU, by the cost model. The exchange among ranks is left out."""
        head, settings, shape = self.head, self.recipe.train, self.head.attention
        traffic, step, packs = _FUSED if fused else _PLAIN, self._step(ranks), self._packs(ranks)
        keys = shape.heads * shape.key_width
        per_token = traffic.token_hidden * head.hidden_size + traffic.token_keys * keys
        per_row = traffic.row_hidden * head.hidden_size + traffic.row_keys * keys
        per_row += traffic.row_intermediate * self._active_intermediate
        # In each further layer, a token of the context runs the whole layer, or for a block head makes keys.
        further = (
            traffic.token_keys * keys + traffic.context_hidden * head.hidden_size if head.block else per_row
        )
        moved = step.tokens * (per_token + further * (head.layers - 1))
        moved += step.labels * self._rows * per_row * head.layers
        moved *= 4 / 3 if settings.recompute else 1  # the forward pass is about a third
        if head.block:
            moved += (
                traffic.block_score * shape.heads * head.layers * step.labels * self._rows * self._seen(step)
            )
        # A plain LK loss passes over the logits twice as often as the KL does.
        passes = 1 if fused or set(settings.losses) == {"kl"} else 2
        moved += step.labels * self._loss_rows * passes * traffic.row_logits * self._loss_vocabulary
        launches: float = math.ceil(packs) * traffic.pack_launches
        launches += traffic.sample_launches * step.tokens / self.data.mean_length
        # Each later pack is copied in beside the work on the one before it.
        first_pack = (step.tokens * len(head.aux_layers) + step.labels) * head.hidden_size * 2 / packs
        work = self._arithmetic(step) + Work(
            bytes=moved * dtype.itemsize / 2 + 6 * self.parameters + _GRADIENT_BYTES * self.trained,
            launches=launches * (1 if head.block else settings.ttt_steps) * head.layers,
            copy_seconds=first_pack / PINNED_COPY_SPEED,
        )
        work += self._update(fused) * (1 / ranks)
        return work.seconds(dtype, attention_rate(shape.key_width, shape.value_width, fused))

    def _step(self, ranks: int) -> Amount:
        """One rank's share of an optimizer step."""
        steps = self.steps_per_epoch * ranks
        return Amount(self.data.train.tokens / steps, self.labels_per_epoch / steps)

    def _packs(self, ranks: int) -> float:
        """In a rank's step. A pack ends at whichever of its two limits it meets first."""
        settings, step = self.recipe.train, self._step(ranks)
        return max(1, step.labels / settings.pack_rows, step.tokens / settings.pack_tokens)

    @property
    def _trained_output_head(self) -> int:
        return self.sizes["lm_head.weight"] * is_trained("lm_head.weight", self.recipe.draft)

    @property
    def _active_intermediate(self) -> int:
        """The inner width of all feed-forward blocks that a row goes through in a layer."""
        experts = self.head.experts
        return (experts.active + experts.shared) * experts.width if experts else self.head.intermediate_size

    @property
    def _loss_vocabulary(self) -> float:
        """A sampled vocabulary also takes the distinct tokens of a step's text, estimated by Heaps' law."""
        distinct = self._step(ranks=1).tokens ** 0.8
        return min((self.recipe.train.sampled_vocabulary or math.inf) + distinct, self.head.draft_vocab_size)

    def _arithmetic(self, amount: Amount) -> Work:
        """For each row a weight costs 2 forward, 2 for the row's gradient, and 2 for its own if trained."""
        head, settings, shape = self.head, self.recipe.train, self.head.attention
        again = 2 * settings.recompute

        def cost(name: str) -> float:
            active = head.experts.active / head.experts.routed if head.experts and ".experts." in name else 1
            return self.sizes[name] * active * (4 + again + 2 * is_trained(name, self.recipe.draft))

        layers = sum(
            cost(name)
            for name in self.shapes
            if name != "fc.weight" and role(name, self.shapes[name]) != "table"
        )
        keys = sum(cost(name) for name in self.shapes if ".kv_" in name) / head.layers
        # EAGLE-3's `fc` runs once for a token, on aux states that need no gradient. Another kind's runs anew
        # at each later step.
        once = kind_of(head).reads_aux_states
        fc = cost("fc.weight") - 2 * self.sizes["fc.weight"] * once
        earlier = (head.layers - 1) / head.layers  # the layers before the last run step 0 on every token
        logits = self._loss_vocabulary * head.hidden_size
        output = self._loss_rows * logits * (6 if self._trained_output_head else 4)
        objectives = (replace(objective_of(head, settings), loss=loss) for loss in settings.losses)
        whole = any(each.needs_whole_vocabulary for each in objectives) and not settings.sampled_vocabulary
        teacher = 2 * (head.vocab_size * head.hidden_size if whole else logits)
        seen = self._seen(amount)
        if head.block:
            markov = self._loss_vocabulary * head.block.markov.rank if head.block.markov else 0
            per_token, per_label = (
                fc + keys * head.layers,
                self._rows * layers + (2 + 4 * self._loss_rows) * markov,
            )
            pairs = head.layers * amount.labels * self._rows * seen
        else:
            per_token = fc + keys + earlier * layers
            per_label = (self._rows - earlier) * layers - keys + (self._rows - 1) * fc * (not once)
            pairs = head.layers * (amount.labels * (self._rows - earlier) * seen)
            pairs += (head.layers - 1) * amount.tokens * self.data.mean_length / 2
        products = amount.tokens * per_token + amount.labels * (per_label + output + teacher)
        return Work(products, (7 + again) * pairs * shape.heads * (shape.key_width + shape.value_width))

    def _seen(self, amount: Amount) -> float:
        """Replies end their samples, so a trained row sees more than half of one."""
        return self.data.mean_length * (1 - amount.labels / amount.tokens / 2)

    def _update(self, fused: bool) -> Work:
        """The optimizer's work for all ranks together."""
        work = Work()
        for name, shape in self.shapes.items():
            if not is_trained(name, self.recipe.draft):
                continue
            if not self._has_muon(name):
                work += Work(bytes=_ADAMW_BYTES * shape.numel())
                continue
            short, long = sorted(shape[-2:])
            # The plain version has five rounds of three products. The fused one works on the Gram matrix.
            products = short**2 * (6 * long + 14 * short if fused else 20 * long + 10 * short)
            moved = (_FUSED if fused else _PLAIN).muon_weight * short * long
            work += Work(products, bytes=moved, launches=30) * shape[:-2].numel()
        return work

    def _activations(self, tokens: float, rows: float, width: int) -> float:
        """What the backward pass needs of every token once, and of every trained row at each TTT step."""
        head, settings, shape = self.head, self.recipe.train, self.head.attention
        hidden, keys = head.hidden_size, shape.heads * max(shape.key_width, shape.value_width)
        inputs = len(head.aux_layers) * hidden
        per_token = inputs * (2 + width) + hidden * (8 + 2 * width)
        per_row = hidden * (16 + 4 * width) + (3 * keys + 4 * head.intermediate_size) * width
        first_keys = tokens * 3 * keys * width * head.layers  # keys, values, and a gradient being summed
        # Earlier packs that share tokens with this one keep their activations.
        tokens += (
            settings.pack_tokens
            * (self.data.store is None or self.data.distinct_share < 1)
            * (self.data.longest > settings.pack_tokens)
        )
        if head.block:  # it runs each layer once, and can make a layer's keys again
            per_row += _CONVOLUTION_BYTES * hidden * bool(head.block.convolution)
            layer = first_keys / head.layers + rows * self._rows * per_row
            if settings.recompute:
                return tokens * per_token + 2 * layer + rows * self._rows * 8 * hidden * head.layers
            return tokens * per_token + layer * head.layers
        per_token, per_row = per_token + per_row * (head.layers - 1), per_row * head.layers
        if settings.recompute:
            kept = tokens * (2 * inputs + 4 * hidden) + rows * settings.ttt_steps * (
                8 * hidden + 2 * keys * width
            )
            return first_keys + kept + max(min(tokens, 4096) * per_token, rows * per_row)
        return first_keys + tokens * per_token + rows * settings.ttt_steps * per_row
