"""The `train` section: what is learnt, and how it is computed."""

from typing import Literal, Self

from pydantic import model_validator

from eagle3_mla.recipe.section import ComputeType, Count, NonNegative, Positive, Section, Share

LossName = Literal["kl", "lk_likelihood", "lk_hybrid", "ce_l1", "e2e_tv"]
# A head's token input at an image's position: the placeholder token's embedding, or the image's vector.
ImageInput = Literal["placeholder", "vectors"]
ImageInputSetting = Literal["auto", "placeholder", "vectors", "both"]


class TrackingSettings(Section):
    wandb: bool = False
    """Send the metrics and the recipe's target, draft and train settings to Weights & Biases."""
    wandb_project: str = "eagle3-mla"
    """The project that holds the run."""
    wandb_entity: str | None = None
    """The user or team that owns the project. Default: that of your login."""
    wandb_name: str | None = None
    """The run's name. Default: the name of `output_dir`."""
    wandb_offline: bool = False
    """Record the run in `output_dir` and send nothing, for a later `wandb sync`."""
    tensorboard: bool = False
    """Write TensorBoard events to `tensorboard/` in `output_dir`."""


class TrainSettings(Section):
    epochs: Positive = 2
    """Passes over the data. It may be a fraction, and `capture.passes` multiplies it."""
    steps: Count | None = None
    """Optimizer steps. Replaces `epochs`."""
    batch_labels: Count = 16384
    """Supervised tokens in an average optimizer step, over all ranks. A step takes whole samples."""
    span_labels: Count | None = None
    """If a sample has more supervised tokens than this, train on a random contiguous span of this many. The
    loss is weighted so that it stays unbiased."""

    ttt_steps: Count = 4
    """Draft steps that are unrolled and trained. A block head has `draft.block_drafts` in their place."""
    anchor_every: Count = 4
    """Block heads: a block starts at one in this many supervised tokens. Each epoch picks different ones."""
    step_decay: Positive = 0.8
    """The loss of TTT step k, or of a block's draft k, has the weight `step_decay` to the power k."""
    loss: LossName = "kl"
    """`kl` is the KL divergence from the target. `lk_likelihood` and `lk_hybrid` aim at acceptance itself.
    `ce_l1` is the DSpark paper's 0.1 x cross-entropy + 0.9 x L1 distance, and needs the full vocabulary.
    `e2e_tv` aims at the acceptance of the whole chain, and ignores `step_decay`."""
    final_loss: LossName | None = None
    """Change to this loss for the last `final_share` of the steps."""
    final_share: Share = 0.3
    """Share of the steps, at the end, that `final_loss` trains."""
    lk_eta: Positive = 3
    """`lk_hybrid` gives KL the weight exp(-`lk_eta` x acceptance)."""
    outside_vocabulary: Literal["renormalize", "drop", "weight"] = "renormalize"
    """What to do with the target's probability on tokens that the head cannot draft. `renormalize` ignores
    it. `drop` skips a label whose best token is one of those. `weight` weights each label by the probability
    of the tokens that the head can draft. The last two need the target's logits over all tokens."""
    sampled_vocabulary: Count | None = None
    """Compute each step's loss over about this many draft tokens, drawn by frequency, and those of the
    step's own text. A large vocabulary then trains at the price of a small one."""
    image_input: ImageInputSetting = "auto"
    """What the head gets as its token input at an image's positions: the `placeholder` token's embedding, the
    image's `vectors`, or `both`, with one drawn for each sample in each step. `auto` is whatever the engines
    give this kind of head, which is both for EAGLE-3. Block heads get neither."""
    long_contexts: Share = 0.125
    """Share of each step's conversations that are trained as if they lay in a long context: their positions
    get gaps, up to `serving.max_model_len`, and they attend to excerpts of the other conversations too. A
    new head's fitted start then prefers recent tokens, if its RoPE and embeddings allow that. 0 turns both
    off."""

    start: Literal["fitted", "random"] = "fitted"
    """The first weights of a new EAGLE-3 or block head: `fitted` by least squares on the first batches, or
    `random`. With `draft.output_head=random` they are always random."""
    optimizer: Literal["muon", "adamw"] = "muon"
    """`muon` uses Muon for matrices, and AdamW for norms and token tables. `adamw` uses AdamW for all."""
    learning_rate: Positive | None = None
    """The peak learning rate. Default: 4e-3 for Muon and 1e-3 for AdamW, times the square root of 576 /
    hidden size. A run that fine-tunes a head takes a quarter of that."""
    weight_decay: NonNegative = 0
    """Decoupled decay of the matrices."""
    warmup: Share = 0.02
    """Share of the steps over which the learning rate rises."""
    cooldown: Share = 0.6
    """Share of the steps, at the end, over which the learning rate falls to zero."""
    max_grad_norm: Positive = 1
    """Gradients are clipped to this norm."""

    dtype: ComputeType = "auto"
    """The type in which matrix products are computed. Weights stay float32. `auto` is bfloat16 where the
    device supports it natively."""
    pack_tokens: Count = 16384
    """Tokens in one forward pass. A longer sample gets a pass to itself."""
    pack_rows: Count = 4096
    """Supervised tokens in one forward pass. Lower this first to save memory."""
    recompute: bool = False
    """Save memory by computing each TTT step, or a block head's layers, again in the backward pass."""
    attention: Literal["auto", "torch", "flash_attn", "matmul"] = "auto"
    """The attention kernels. `auto` leaves the choice to `kernels`; any other value overrides it."""
    compile: bool = False
    """Use `torch.compile` for the head's layers and the loss."""

    save_every: Count = 1000
    """Steps between checkpoints."""
    keep_checkpoints: Count = 2
    """Recent checkpoints that are kept, beside the best."""
    eval_every: Count | None = None
    """Steps between measurements of held-out acceptance; a new best is saved. Default: `save_every`."""
    eval_samples: Count = 256
    """The most held-out samples on which training measures acceptance."""
    export_dtype: Literal["bfloat16", "float32"] = "bfloat16"
    """The type in which `head/` is written. The embedding keeps the target's type."""
    max_skipped_steps: Count = 10
    """A step whose loss or gradient is not finite is skipped. This many in a row stop the run."""
    tracking: TrackingSettings = TrackingSettings()
    """Where metrics go, besides `metrics.jsonl` and `curves.png`."""

    @property
    def losses(self) -> list[LossName]:
        return [self.loss, self.final_loss] if self.final_loss else [self.loss]

    def loss_at(self, step: int, total: int) -> LossName:
        """Return the loss that a step trains on. `step` counts from 0."""
        return self.losses[-1] if step >= total - round(self.final_share * total) else self.loss

    @model_validator(mode="after")
    def _check_sampling(self) -> Self:
        if self.sampled_vocabulary and self.outside_vocabulary != "renormalize":
            raise ValueError("has sampled_vocabulary, which needs outside_vocabulary=renormalize")
        if "e2e_tv" in self.losses and self.outside_vocabulary != "renormalize":
            raise ValueError("has the loss e2e_tv, which needs outside_vocabulary=renormalize")
        return self
