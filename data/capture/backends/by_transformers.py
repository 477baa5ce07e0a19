"""Capture through transformers, for the architectures and weight formats that our runtime lacks."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from eagle3_mla.data.capture.backends.interface import FeatureStream, Job, ProgressCallback
from eagle3_mla.data.capture.backends.sharing import Pass
from eagle3_mla.data.stores.tokens import Sample
from eagle3_mla.errors import UserError
from eagle3_mla.model.machine import rank_count
from eagle3_mla.model.storage.config_json import LANGUAGE_TYPES

_COMPARED_LOGITS = 4096
_TOLERANCE = 0.05
_LATENT_NORMS = ("q_a_layernorm", "kv_a_layernorm")  # transformers gives them 1e-6, whatever the config says


class TransformersBackend:
    """A back end that runs one sample a pass, so that an architecture's padding cannot matter."""

    tokens_per_call = 0

    def __init__(self, job: Job) -> None:
        from transformers import AutoModelForCausalLM

        self.job = job
        self.name = job.target.files.name
        self.checked = False
        self.tower = job.new_tower()
        use_device_map = job.device.type == "cuda" and rank_count() == 1
        try:
            self.model, report = AutoModelForCausalLM.from_pretrained(
                job.target.files.folder or self.name,
                revision=job.target.files.revision,
                dtype=job.dtype,
                device_map="auto" if use_device_map else job.device,
                use_safetensors=True,
                output_loading_info=True,
                **self._model_choice(),
                **self._index_cache(),
            )
        except (OSError, ValueError, ImportError, RuntimeError) as error:
            raise UserError(
                f"transformers cannot load {self.name}: {' '.join(str(error).split())}"
            ) from error
        if report["missing_keys"]:  # transformers has filled them with noise
            raise UserError(f"The target {self.name} has no tensor {min(report['missing_keys'])}.")
        for name, module in self.model.named_modules():
            if name.endswith(_LATENT_NORMS) and hasattr(module, "variance_epsilon"):
                module.variance_epsilon = job.target.config.latent_norm_eps

    @torch.no_grad()
    def run(self, samples: Sequence[Sample], advance: ProgressCallback) -> FeatureStream:
        for sample in samples:
            tokens = torch.from_numpy(sample.tokens)[None].to(self.model.device, torch.long)
            inputs = {"input_ids": tokens}
            if (vectors := Pass([sample], [0]).image_vectors(self.tower)) is not None:
                embedded = self.model.get_input_embeddings()(tokens.clamp(min=0))
                inputs = {
                    "inputs_embeds": embedded.masked_scatter(tokens[..., None] < 0, vectors.to(embedded))
                }
            result = self.model(**inputs, output_hidden_states=True, use_cache=False, logits_to_keep=1)
            # Entry s is the stream entering layer s, except the last, which has had the final norm.
            states = [state[0] for state in result.hidden_states]
            if not self.checked:
                self._check(states, result.logits[0, -1])
            aux = torch.cat([states[layer].cpu() for layer in self.job.settings.aux_layers], -1)
            advance(len(sample.tokens))
            yield self.job.features(sample, aux, states[-1], vectors)

    def _model_choice(self) -> dict[str, Any]:
        """Return the arguments that load only the language model of a release with a vision tower."""
        from transformers import AutoConfig

        target = self.job.target
        is_trusted = self.job.recipe.target.trust_remote_code
        if target.json["model_type"] not in LANGUAGE_TYPES or (is_trusted and "auto_map" in target.json):
            return {"trust_remote_code": is_trusted}
        whole = AutoConfig.from_pretrained(
            target.files.folder or self.name, revision=target.files.revision, trust_remote_code=False
        )
        config = whole.text_config
        if quantization := getattr(whole, "quantization_config", None):
            config.quantization_config = quantization
        names = {r"^language_model\.": "", r"^model\.(language|text)_model\.": "model."}
        return {"config": config, "key_mapping": names, "trust_remote_code": False}

    def _index_cache(self) -> dict[str, Any]:
        config = self.job.target.config
        if config.index and config.model_type == "glm_moe_dsa":
            return {"indexer_types": config.index.types}
        if config.index and "S" in config.index.pattern:
            raise UserError(
                f"transformers has no IndexCache for {self.name}. Choose another capture.backend."
            )
        return {}

    def _check(self, states: Sequence[Tensor], logits: Tensor) -> None:
        """Verify that the logits are `lm_head` times the final state, which is how training rebuilds them."""
        weights = self.job.target
        if len(states) != weights.config.layers + 1 or states[1].shape[-1] != weights.config.hidden_size:
            raise UserError(f"The target {self.name} is not supported: it has no single residual stream.")
        rebuilt = weights.shared_tensors().lm_head[:_COMPARED_LOGITS].float() @ states[-1][-1].float().cpu()
        if (rebuilt - logits[: len(rebuilt)].float().cpu()).norm() > _TOLERANCE * rebuilt.norm():
            raise UserError(
                f"The target {self.name} is not supported: its logits are scaled or capped after lm_head."
            )
        self.checked = True
