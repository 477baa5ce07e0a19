"""What a recipe will need, worked out before anything is downloaded or rented."""

import functools
import math

import torch

from eagle3_mla.data.batches.related_windows import MIN_FAMILIES
from eagle3_mla.data.batches.windows import RunSteps
from eagle3_mla.data.capture.backends.choice import bytes_to_download
from eagle3_mla.data.capture.backends.memory import CaptureMemory, StreamingPlan, tower_memory
from eagle3_mla.data.capture.sample_set import SampleSet
from eagle3_mla.data.capture.stage import layers_to_store, missing_samples
from eagle3_mla.data.features.size import FeatureSize
from eagle3_mla.data.providers.choice import provider_type, steps_of
from eagle3_mla.data.providers.repeated_capture import repeated_share
from eagle3_mla.data.providers.window_size import WindowSizer
from eagle3_mla.data.sampling.traffic import Traffic
from eagle3_mla.data.stores.recorded_states import recorded_layers
from eagle3_mla.errors import UserError
from eagle3_mla.model.cost.tower import flops_per_vector, tower_parameters
from eagle3_mla.model.decoding.capacity import decoding_obstacle
from eagle3_mla.model.devices import DTYPES, inference_dtype, training_dtype
from eagle3_mla.model.machine import Memory
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.model.target.sizes import TargetSize
from eagle3_mla.model.vision.encoders import Encoder
from eagle3_mla.recipe import Recipe
from eagle3_mla.train.first_weights.head import head_config
from eagle3_mla.train.plan.data_size import Amount, ExpectedData
from eagle3_mla.train.plan.hardware import Hardware
from eagle3_mla.train.plan.memory import RankMemory, target_memory
from eagle3_mla.train.plan.training_cost import TrainingCost


class Plan:
    """The memory, the disk space and the amounts of work of a run. `hours.py` turns those into time."""

    def __init__(
        self,
        recipe: Recipe,
        weights: ModelWeights,
        data: ExpectedData,
        hardware: Hardware,
        window_tokens: int | None = None,
    ) -> None:
        """Make the plan.

        `window_tokens` replaces `capture.window_tokens` in a run whose windows are fixed.
        """
        self.recipe = recipe
        self.weights = weights
        self.data = data
        self.hardware = hardware
        self.on_gpu = hardware.machine.gpu is not None
        self.head = head_config(recipe, weights)
        self.size = TargetSize.of(weights.config)
        self.stored_layers = layers_to_store(recipe, weights, self.head.aux_layers)
        device = torch.device("cuda" if self.on_gpu else "cpu")
        self.target_dtype = inference_dtype(recipe.target.dtype, device)
        self.train_dtype = training_dtype(recipe.train.dtype, device)
        self.training = TrainingCost.of(recipe, self.head, data)
        self.memory = RankMemory(self.training, self.train_dtype, self.size, hardware)
        self.feature = FeatureSize.of(
            self.head.hidden_size, len(self.stored_layers), recipe.capture.dtype, recipe.capture.fp8_aux
        )
        self._tower = tower_memory(weights, self.target_dtype, data.has_images)
        self._given_window = window_tokens or recipe.capture.window_tokens
        # A target that fits under the provider of a resident one stays resident.
        self.traits = provider_type(recipe.capture, streams=False).traits
        self.resolved_recipe = recipe  # with the back end that `auto` stands for, once that is known
        self.backend = self._capture_memory(None).choose(self.memory.free_for_capture)
        capture = recipe.capture.model_copy(update={"backend": self.backend})
        self.resolved_recipe = recipe.model_copy(update={"capture": capture})
        self.provider_type = provider_type(recipe.capture, self.backend == "streamed")
        self.traits = self.provider_type.traits

    @property
    def size_is_known(self) -> bool:
        """Whether the target's architecture is known.

        If not, `size` is that of a dense model of the target's widths, and no figure may come from it.
        """
        return not self.weights.config.unsupported

    @property
    def can_decode(self) -> bool:
        """Whether the target can decode here. Decoding may spread the layers over all GPUs."""
        machines = [self.hardware.machine] * self.hardware.ranks
        return decoding_obstacle(self.weights.config, self.target_dtype, machines) is None

    @property
    def epochs(self) -> float:
        """The number of passes over the data. Each repeated pass over a training window counts."""
        return self.training.steps / self.training.steps_per_epoch

    @functools.cached_property
    def new_share(self) -> float:
        """The share of the tokens that the store lacks. It is looked up only in `stored` mode."""
        if not self.traits.captures_ahead or self.data.store is None:
            return 1
        return self._missing.tokens / (self.data.train.tokens + self.data.held_out.tokens)

    @functools.cached_property
    def _missing(self) -> SampleSet:
        assert self.data.store
        return missing_samples(self.recipe, self.weights, self.data.store.splits, self.stored_layers)

    @functools.cached_property
    def own_share(self) -> float:
        """The share of the captured tokens that no other sample of their shard has before them."""
        if (
            self.traits.keeps_target
            or self.data.distinct_share == 1
            or not self.weights.config.shares_prefixes
        ):
            return 1
        if self.data.sample:
            return self._sampled_own_share(self.data.sample)
        assert self.data.store
        if self.traits.captures_ahead:
            wanted = self._missing
        elif self.window_bytes < 0:
            return 1
        else:
            wanted = SampleSet.of(None, {"train": self.data.store["train"]}).subset(
                self._steps.window_at(0).samples
            )
        shard = self.recipe.capture.shard_tokens if self.traits.uses_disk else wanted.tokens
        return 1 - wanted.in_sharing_order(self.weights.config).tokens_saved(shard) / max(wanted.tokens, 1)

    def _sampled_own_share(self, traffic: Traffic) -> float:
        shard = self.recipe.capture.shard_tokens if self.traits.uses_disk else math.inf
        if self.traits.captures_ahead:
            return traffic.own_share(1, shard)
        # The share of the data that a window would hold if nothing were shared.
        held = max(self._window_capacity, 1) / self._bytes(self.data.train)
        window = held * self.data.train.tokens
        if self._keeps_conversations:  # each family of a window has its prefix again
            return traffic.own_share(1, min(shard, window / MIN_FAMILIES))
        return traffic.own_share(min(held, 1), min(shard, window))

    @property
    def computed_share(self) -> float:
        """A server is sent every sample whole, and so is transformers."""
        return self.own_share if self.backend in ("resident", "streamed") else 1

    def run_steps(self, anchor_every: int = 1, window_tokens: int | None = None) -> RunSteps:
        """Return the run's steps and windows. The tokens must have been counted."""
        assert self.data.store
        window = window_tokens or (self.window_tokens if self.traits.holds_windows else 0)
        sizes = self.weights.config, len(self.stored_layers), window
        return steps_of(self.traits, self.recipe, self.data.store, *sizes, anchor_every)

    @functools.cached_property
    def _steps(self) -> RunSteps:
        return self.run_steps()

    @functools.cached_property
    def window_tokens(self) -> int:
        """The tokens of a window in host memory, for all ranks. Unless it is given, it holds any step."""
        if self._given_window:
            return self._given_window
        step = self.data.train.tokens / self.training.steps_per_epoch
        window = self._sizer.default(step * self.data.distinct_share, self.recipe.capture.passes)
        window = min(window, math.ceil(self.data.train.tokens))
        if self.data.store is None:
            shares = self._keeps_conversations
            return max(window, math.ceil(step * self.data.distinct_share if shares else step))
        steps = self.run_steps(window_tokens=window)
        try:
            steps.require_capacity()
        except UserError:
            return steps.largest_step_tokens()
        return window

    @property
    def window_fits(self) -> bool:
        return self._sizer.fits(self.window_tokens)

    @functools.cached_property
    def _sizer(self) -> WindowSizer:
        machine = self.memory.free_for_capture
        return WindowSizer(
            self._capture_memory, self.backend, machine, self.hardware.ranks, self.data.mean_length
        )

    @functools.cached_property
    def capture(self) -> CaptureMemory:
        return self._capture_memory(
            self._sizer.held_tokens(self.window_tokens) if self.traits.holds_windows else None
        )

    def _capture_memory(self, held_tokens: int | None) -> CaptureMemory:
        data = self.data
        longest = max(data.longest, int(data.store["held_out"].lengths.max(initial=0)) if data.store else 0)
        return CaptureMemory(
            self.resolved_recipe,
            self.weights.config,
            len(self.stored_layers),
            self.target_dtype,
            longest,
            data.train.tokens * self._captures,
            self.traits.holds_windows,
            self.memory.beside_capture(self.traits),
            held_tokens,
            self._tower,
        )

    @property
    def _captures(self) -> float:
        """How often a training sample is captured."""
        return 1 if self.traits.captures_ahead else self.epochs / self.recipe.capture.passes

    @functools.cached_property
    def repeated_share(self) -> float:
        """The share of a step's tokens that other ranks capture again. With windows, ranks exchange them."""
        if not self.traits.keeps_target:
            return 0
        long_contexts = self.recipe.train.long_contexts
        data = self.data
        step_tokens = data.train.tokens / self.training.steps_per_epoch
        return repeated_share(data.traffic, data.mean_length, step_tokens, self.hardware.ranks, long_contexts)

    @property
    def captured_tokens(self) -> float:
        training = self.data.train.tokens * self._captures * (1 + self.repeated_share)
        tokens = training + self.data.held_out.tokens
        return tokens * self.new_share * self.computed_share

    @property
    def captured_bytes(self) -> float:
        """The bytes of all features that the run makes."""
        share = self.captured_tokens / self.computed_share / self.data.train.tokens
        return share * self._stored_bytes(self.data.train)

    @property
    def fed_bytes(self) -> float:
        """The bytes of all packs that the run trains on."""
        return self._bytes(self.data.train) * self.epochs

    @functools.cached_property
    def window_bytes(self) -> float:
        """The training features that are at hand at one time. Negative if a window holds no step."""
        whole = self._bytes(self.data.train)
        if not self.traits.offloads_trainer:
            return self._stored_bytes(self.data.train) if self.traits.captures_ahead else 0
        per_token = whole / self.data.train.tokens
        if self.data.store is not None:
            try:
                return self._steps.largest() * (1 if self.traits.uses_disk else per_token)
            except UserError:
                return -1
        capacity = self._window_capacity
        if self._keeps_conversations:  # the budget then counts a shared prefix once
            whole = self._stored_bytes(self.data.train) if self.traits.uses_disk else whole * self.own_share
        needed = whole * min(self._captures, 1)
        return min(capacity, needed) if capacity >= whole / self.training.steps_per_epoch else -1

    @property
    def _window_capacity(self) -> float:
        """The bytes of training features that a window's budget allows."""
        if self.traits.uses_disk:
            return (self.recipe.capture.disk_gb or 0) * 1e9 - self._bytes(self.data.held_out)
        return self.window_tokens * self._bytes(self.data.train) / self.data.train.tokens

    @property
    def _keeps_conversations(self) -> bool:
        """Whether the samples of a conversation are captured together, and share their prefix."""
        together = self.traits.captures_ahead or self.recipe.capture.keeps_conversations
        return together and self.weights.config.shares_prefixes

    @property
    def windows(self) -> int:
        """How often the trainer leaves the device for a capture."""
        if not self.traits.offloads_trainer:
            return 0
        tokens = self.data.train.tokens * self._captures * self.computed_share
        return math.ceil(round(tokens / self.hardware.ranks / self.tokens_at_once, 2))

    @property
    def smallest_window_bytes(self) -> float:
        """The held-out features and those of an average step."""
        return self._bytes(self.data.held_out) + self._bytes(self.data.train) / self.training.steps_per_epoch

    @property
    def feature_bytes(self) -> float:
        """The bytes of features that the run adds to the disk."""
        window = max(self.window_bytes, 0) if self.traits.uses_disk else 0
        return (self._stored_bytes(self.data.held_out) + window) * self.new_share

    @property
    def checkpoint_bytes(self) -> int:
        return self.training.checkpoint_bytes(self.train_dtype)

    @property
    def saved_bytes(self) -> float:
        """The bytes of the weights and the optimizer's state from which one checkpoint is written."""
        return self.training.weight_bytes(self.train_dtype) + self.training.optimizer_bytes

    @property
    def head_bytes(self) -> int:
        return self.training.head_bytes(2 * self.size.embedding, self.weights.config.quantization is not None)

    @property
    def disk_bytes(self) -> float:
        """The bytes under `output_dir` and `capture.dir`. A token and its mask take 5 bytes."""
        tokens = 5 * self.data.tokens + self.data.image_file_bytes
        return (
            tokens + self.feature_bytes + max(self.recording_bytes, self.checkpoint_bytes + self.head_bytes)
        )

    @property
    def recording_bytes(self) -> float:
        """The states that regeneration records beside its answers. They are deleted before training."""
        if not self.records_states:
            return 0
        states = len(recorded_layers(self.stored_layers, self.weights.config.layers))
        per_token = 4 + states * self.head.hidden_size * DTYPES[self.recipe.capture.dtype].itemsize
        return (self.data.train.tokens + self.data.held_out.tokens) * per_token

    @property
    def records_states(self) -> bool:
        return self.recipe.data.regenerate.record_features

    @property
    def tokens_at_once(self) -> float:
        """What one rank has to capture before training goes on."""
        if self.traits.offloads_trainer and self.own_share < 1 and self.data.store:
            tokens = float(self._steps.schedule.samples.lengths[self._steps.window_at(0).samples].sum())
        elif self.traits.offloads_trainer and not (self._keeps_conversations and self.traits.uses_disk):
            tokens = self.data.train.tokens * max(self.window_bytes, 1) / self._bytes(self.data.train)
            tokens /= self.own_share if self._keeps_conversations else 1
        else:
            share = max(self.window_bytes, 1) / self._stored_bytes(self.data.train)
            tokens = self.data.train.tokens * share
            tokens += self.data.held_out.tokens if self.traits.captures_ahead else 0
        return max(tokens * self.new_share * self.computed_share / self.hardware.ranks, 1)

    @functools.cached_property
    def _streaming(self) -> StreamingPlan | None:
        return self.capture.streaming(self.memory.free_for_capture) if self.backend == "streamed" else None

    @property
    def stream_tokens(self) -> int:
        """The tokens of one reading. Like capture itself, this cuts the tokens at hand into even parts."""
        most = self._streaming.window_tokens if self._streaming else self.data.longest
        return math.ceil(self.tokens_at_once / math.ceil(self.tokens_at_once / most))

    @property
    def kept_bytes(self) -> float:
        """The bytes of a streamed target's weights that a node caches in its spare host memory."""
        return self.capture.kept_bytes(self._streaming) if self._streaming else 0

    @property
    def capture_memory(self) -> Memory:
        return self.memory.while_capturing(self.traits, self._target_memory)

    @property
    def training_memory(self) -> Memory:
        return self.memory.while_training(self.traits, self._target_memory, self.capture)

    @property
    def readings(self) -> int:
        """How often the target's weights go to each device."""
        if self.traits.keeps_target:
            return 1
        at_once = self.stream_tokens if self.backend == "streamed" else self.tokens_at_once
        return math.ceil(round(self.captured_tokens / self.hardware.ranks / at_once, 2))

    @property
    def weight_bytes_read(self) -> float:
        """The bytes of weights read from the disks of all nodes. A node reads them once for all its ranks."""
        if self.recipe.capture.uses_server:
            return 2 * self.size.shared_parameters
        read = self.readings * self.size.all_layer_bytes - max(self.readings - 1, 0) * self.kept_bytes
        return read * self.hardware.nodes

    @property
    def feature_bytes_read(self) -> float:
        return self.fed_bytes if self.traits.uses_disk else 0

    @property
    def download_bytes(self) -> float:
        if self.recipe.capture.uses_server:
            return 2 * self.size.shared_parameters * self.weights.share_to_download() + self._tower_download
        return bytes_to_download(self.weights) + self._tower_download

    @functools.cached_property
    def tower_flops(self) -> float:
        """The vision tower's operations for a captured token, on average."""
        if not (self._encoder and self.data.traffic):
            return 0
        vectors = self.data.traffic.means.image_vectors
        return self._image_share(self.computed_share) * flops_per_vector(self._encoder, vectors)

    @functools.cached_property
    def _encoder(self) -> Encoder | None:
        """The vision tower without its weights, if the data has images and the tower can run here."""
        tower = self.weights.tower if self.data.has_images else None
        return tower.empty() if tower and tower.is_in_transformers else None

    @property
    def _tower_download(self) -> float:
        """The bytes of the files that only the tower needs. Without the Hub they are told from the config."""
        weights = self.weights
        if not (self._encoder and weights.tower) or weights.files.folder:
            return 0
        if weights.has_listing:
            counted = () if self.recipe.capture.uses_server else weights.language_files()
            if (
                size := weights.files.download_size(set(weights.tower.files).difference(counted))
            ) is not None:
                return size
        return 2 * tower_parameters(self._encoder) * weights.share_to_download()

    @property
    def _target_memory(self) -> Memory:
        stream_tokens = self.stream_tokens if self.backend == "streamed" else None
        return target_memory(self.capture, stream_tokens, self.size_is_known)

    def _stored_bytes(self, amount: Amount) -> float:
        shared = amount.tokens * (1 - self.own_share)
        vectors = (amount.tokens - shared) * self._image_share(self.own_share)
        return self.feature.total(amount.tokens, amount.labels, shared, vectors)

    def _bytes(self, amount: Amount) -> float:
        return self.feature.total(amount.tokens, amount.labels, vectors=amount.tokens * self._image_share(1))

    def _image_share(self, captured: float) -> float:
        """Return the share of image positions among the tokens, when this share of them is `captured`."""
        if not self.data.has_images:
            return 0
        return self.data.own_image_share if captured < 1 else self.data.image_share
