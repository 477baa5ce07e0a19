"""Reading and writing the folder of an EAGLE-3 head."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from eagle3_mla.console import warn
from eagle3_mla.errors import UserError
from eagle3_mla.model.head_files.corrections import Correction
from eagle3_mla.model.head_files.d2t import read_vocabulary
from eagle3_mla.model.head_files.eagle3_config import (
    head_from_json,
    head_to_json,
    is_eagle3_mla,
    uses_neox_rope,
)
from eagle3_mla.model.head_files.eagle3_layer_ids import layers_are_ambiguous
from eagle3_mla.model.head_files.eagle3_weights import HeadWeights, weight_shapes
from eagle3_mla.model.head_files.interface import HeadFiles, LoadOptions
from eagle3_mla.model.heads.base import Head
from eagle3_mla.model.heads.config import HeadConfig
from eagle3_mla.model.heads.kinds import EMBEDDING, LM_HEAD, assemble
from eagle3_mla.model.storage.model_files import ModelFiles
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.recipe.draft import EngineName


class Eagle3Files(HeadFiles):
    @classmethod
    def recognises(cls, files: ModelFiles) -> bool:
        return is_eagle3_mla(files.optional_json(cls.config_file))

    @cached_property
    def files(self) -> ModelFiles:
        return ModelFiles(self.name)

    @cached_property
    def json(self) -> dict[str, Any]:
        return self.files.json(self.config_file)

    @cached_property
    def config(self) -> HeadConfig:
        config = head_from_json(self.json, self.target.config, self.name)
        if self.json.get("draft_vocab_size") is not None:
            return config
        # ModelOpt leaves the size out, even for a pruned head, so only the weights can tell.
        return replace(config, draft_vocab_size=HeadWeights.read(self.files).map_length or config.vocab_size)

    def load(self, options: LoadOptions) -> Head:
        """Load the head. Other trainers' spellings are read as they meant them."""
        config = self.config
        target = self.target
        stored = HeadWeights.read(self.files)
        shared = target.shared_tensors()
        if not options.quiet and layers_are_ambiguous(self.json, target.config):
            warn(
                f"vLLM and SGLang read different aux layers from the config of {self.name}. "
                f"{list(config.aux_layers)} is used; `eagle3-mla check` measures which fit the weights."
            )
        if not options.quiet and stored.has_other_embedding(shared.embedding):
            warn(
                f"The embedding in {self.name} is not that of {target.files.name}, so it may have been "
                "trained for another model. The target's embedding is used, as in SGLang. vLLM would draft "
                "with the head's own, unless `eagle3-mla export` replaces it."
            )
        weights = dict(stored.parameters)
        if not config.pruned:
            weights.setdefault(LM_HEAD, shared.lm_head)  # as in vLLM and TensorRT-LLM
        if faults := weight_shapes(config).compare(weights).phrases():
            raise UserError(
                f"The weights of the head {self.name} do not match its config: {'; '.join(faults)}."
            )
        try:
            vocabulary, order = read_vocabulary(stored.d2t, stored.t2d, config, options.d2t).sort()
        except UserError as error:
            raise UserError(
                f"The head {self.name} cannot be used: {error} See `eagle3-mla check`."
            ) from error
        weights[LM_HEAD] = weights[LM_HEAD][order]  # a full vocabulary is written without a map, so in order
        weights = {name: weight.to(options.dtype, copy=True) for name, weight in weights.items()}
        head = assemble(config, weights, shared.embedding, vocabulary)
        return Correction(halves=True).apply(head, target.config) if uses_neox_rope(self.json) else head

    @classmethod
    def contents(
        cls, head: Head, dtype: torch.dtype, target: ModelWeights | None, engine: EngineName | None = None
    ) -> tuple[dict[str, Any], dict[str, Tensor]]:
        tensors = {
            name: weight.to("cpu", dtype, copy=True).contiguous()
            for name, weight in head.state_dict().items()
        }
        if head.config.pruned:  # vLLM has no parameter for the map of a full vocabulary
            vocabulary = head.vocabulary.cpu()
            tensors["d2t"] = vocabulary - torch.arange(len(vocabulary))  # the engines add the draft id
            tensors["t2d"] = torch.zeros(head.config.vocab_size, dtype=torch.bool).index_fill(
                0, vocabulary, True
            )
        if target:  # exactly as the target stores it, so that vLLM shares the target's
            tensors[EMBEDDING] = target.shared_tensors().embedding.contiguous()
        return head_to_json(head.config, dtype), tensors
