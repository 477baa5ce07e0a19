"""Runs under the engine's Python: SGLang's own wheel, as far as it goes on a CPU.

Its arguments, configs, layer choice, loader and both models' forward passes are SGLang's. Its compiled
kernels are absent, so its scheduler cannot run: the cache, the attention product and the draft loop are here.
"""

import importlib.machinery
import sys
import tempfile
from array import array
from collections import defaultdict
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch
import transformers
from forking import answer_cases


class Absent:
    """Stands in for packages that SGLang imports and that these paths never call."""

    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] in ("torchvision", "sgl_kernel"):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        def placeholder(name):
            if name.startswith("__"):
                raise AttributeError(name)
            return MagicMock(name=name, side_effect=RuntimeError(f"{module.__name__} is not installed"))

        module.__getattr__ = placeholder


# transformers must have seen that torchvision is absent before anything stands in for it.
_ = transformers.AutoProcessor, transformers.PreTrainedModel
sys.meta_path.insert(0, Absent())

from sglang.srt import distributed, runtime_context  # noqa: E402
from sglang.srt.configs.device_config import DeviceConfig  # noqa: E402
from sglang.srt.configs.load_config import LoadConfig  # noqa: E402
from sglang.srt.configs.model_config import ModelConfig  # noqa: E402
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend  # noqa: E402
from sglang.srt.layers.rotary_embedding import factory  # noqa: E402
from sglang.srt.managers import mm_schedule  # noqa: E402
from sglang.srt.managers.req_types import Modality, MultimodalDataItem, MultimodalInputs  # noqa: E402
from sglang.srt.model_executor import forward_batch_info as batches  # noqa: E402
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context  # noqa: E402
from sglang.srt.model_executor.model_runner_components import spec_aux_hidden_state  # noqa: E402
from sglang.srt.model_loader import get_model  # noqa: E402
from sglang.srt.models import registry  # noqa: E402, F401 (imports every model, before the forks)
from sglang.srt.models.kimi_k25_eagle3 import Eagle3DeepseekV2ForCausalLM  # noqa: E402
from sglang.srt.server_args import prepare_server_args  # noqa: E402
from sglang.srt.speculative.eagle_worker_v2 import EagleDraftWorker  # noqa: E402
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm  # noqa: E402

ON_THE_CPU = ["--device", "cpu", "--dtype", "float32", "--attention-backend", "torch_native"]


class DenseAttention(AttentionBackend):
    """For one sequence. A prefill comes with expanded keys and values, and a draft step absorbed."""

    def __init__(self):
        self.latents = defaultdict(list)
        self.token_to_kv_pool = SimpleNamespace(layer_router=self)

    def layer(self, index):
        return SimpleNamespace(
            store=lambda layer, slots, latents, values: self.latents[index].append(latents)
        )

    def init_forward_metadata(self, batch):
        pass

    def forward_extend(self, q, k, v, layer, batch, save_kv_cache=True):
        return self._attend(q, k, v, layer, causal=True)

    def forward_decode(self, q, k, v, layer, batch, save_kv_cache=True):
        latents = torch.cat([*self.latents[layer.layer_id], k])
        self.latents[layer.layer_id] = [latents]
        return self._attend(q, latents, latents[..., : layer.v_head_dim], layer, causal=False)

    def _attend(self, q, k, v, layer, causal):
        q, k, v = (x.transpose(0, 1) for x in (q.view(len(q), layer.tp_q_head_num, -1), k, v))
        attended = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, is_causal=causal, scale=layer.scaling
        )
        return attended.transpose(0, 1).flatten(1)


def batch_of(tokens, start=0, states=None):
    tokens, end = torch.tensor(tokens), start + len(tokens)
    positions = torch.arange(start, end)
    return batches.ForwardBatch(
        forward_mode=batches.ForwardMode.DECODE if start else batches.ForwardMode.EXTEND,
        batch_size=1,
        input_ids=tokens,
        positions=positions,
        out_cache_loc=positions,
        req_pool_indices=torch.tensor([0]),
        seq_lens=torch.tensor([end]),
        seq_lens_sum=end,
        extend_prefix_lens_cpu=[start],
        extend_start_loc=torch.tensor([0]),
        extend_seq_lens=torch.tensor([len(tokens)]),
        extend_seq_lens_cpu=[len(tokens)],
        capture_hidden_mode=batches.CaptureHiddenMode.FULL,
        spec_info=None if states is None else SimpleNamespace(hidden_states=states),
    )


def forward(model, tokens, start=0, states=None, **fields):
    """The logits after the last token, and the captured states of all. `fields` are set on the batch."""
    batch = batch_of(tokens, start, states)
    for name, value in fields.items():
        setattr(batch, name, value)
    output = model(batch.input_ids, batch.positions, batch)
    return output.next_token_logits[0], output.hidden_states


def poison_before_loading(head_class):
    """SGLang does not report a parameter that no tensor fills."""

    def load_poisoned(head, weights, load=head_class.load_weights):
        for parameter in head.parameters():
            parameter.data.fill_(torch.nan)
        load(head, weights)

    head_class.load_weights = load_poisoned


def rope_on_the_cpu(*arguments, for_cpu=factory.get_rope_cpu):
    """SGLang's CPU factory knows only YaRN, so plain RoPE comes from the one that GPUs use."""
    scaling = arguments[5]
    return for_cpu(*arguments) if scaling else factory.get_rope(*arguments[:-1])


def load(command_line):
    """The resolved arguments, the choice of aux layers, the target and the head."""
    arguments = prepare_server_args(command_line + ON_THE_CPU)
    arguments.resolve_once()
    runtime_context.publish(arguments, role="scheduler", ranks=runtime_context.SpawnRanks(world_rank=0))
    target_config = ModelConfig.from_server_args(arguments)
    head_config = ModelConfig.from_server_args(
        arguments,
        model_path=arguments.speculative_draft_model_path,
        is_draft_model=True,
        context_length=target_config.context_len,
    )
    aux = spec_aux_hidden_state.resolve_spec_aux_hidden_state_config(
        server_args=arguments,
        model_config=target_config,
        spec_algorithm=SpeculativeAlgorithm.from_string(arguments.speculative_algorithm),
        is_draft_worker=False,
    )
    with tempfile.TemporaryDirectory() as folder:
        distributed.init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
        distributed.initialize_model_parallel()
    factory.get_rope_cpu = rope_on_the_cpu
    target, head = (
        get_model(model_config=config, load_config=LoadConfig(), device_config=DeviceConfig("cpu"))
        for config in (target_config, head_config)
    )
    return arguments, aux, target, head


@torch.no_grad()
def first_round(case):
    poison_before_loading(Eagle3DeepseekV2ForCausalLM)
    arguments, aux, target, head = load(case["arguments"])
    target.set_eagle3_layers_to_capture(aux.eagle_aux_hidden_state_layer_ids)
    result = {
        "layers": list(getattr(target, "language_model", target).model.layers_to_capture),
        "unfilled": [name for name, parameter in head.named_parameters() if parameter.isnan().any()],
        "replies": [],
    }
    if not result["unfilled"]:
        result["replies"] = [
            draft(target, head, prompt, arguments.speculative_num_steps) for prompt in case["prompts"]
        ]
    return result


def prefill(target, prompt):
    """Return the head's tokens, its states, and what else its first batch needs."""
    logits, states = forward(target, prompt)
    return [*prompt[1:], int(logits.argmax())], states, {}


def prefill_with_images(target, prompt):
    """SGLang's own code hashes the images into the ids, runs the tower, and shifts the input for the head."""
    items = [
        MultimodalDataItem(
            modality=Modality.IMAGE,
            offsets=[tuple(image["positions"])],
            feature=torch.tensor(image["patches"]),
            model_specific_data={"grid_thws": torch.tensor([image["grid"]])},
        )
        for image in prompt["images"]
    ]
    for item in items:
        item.set_pad_value()
    images = MultimodalInputs(mm_items=items, im_token_id=prompt["placeholder"])
    ids = list(target.pad_input_ids(array("q", prompt["ids"]), images))
    mm_schedule.init_mm_embedding_cache(0)
    batch = batch_of(ids)
    batch.mm_inputs, batch.spec_algorithm = [images], SpeculativeAlgorithm.EAGLE3
    output = target(batch.input_ids, batch.positions, batch)

    scheduled = SimpleNamespace(
        forward_mode=batch.forward_mode,
        input_ids=torch.tensor(ids),
        extend_lens=[len(ids)],
        chunked_req_next_prompt_token=None,
    )
    worker = MagicMock(can_split_prefill_draft_extend=False)
    EagleDraftWorker._draft_extend_for_prefill(
        worker, scheduled, output.hidden_states, output.next_token_logits.argmax(-1), output.mm_input_embeds
    )
    shifted = worker._run_draft_extend_for_prefill.call_args.kwargs["mm_input_embeds"]
    fields = {"mm_inputs": [images], "mm_input_embeds": shifted}
    return scheduled.input_ids.tolist(), output.hidden_states, fields


def draft(target, head, prompt, depth):
    with forward_context(ForwardContext(DenseAttention())):
        tokens, states, fields = (prefill if isinstance(prompt, list) else prefill_with_images)(
            target, prompt
        )
    first, start, drafts, all_logits = tokens[-1], 0, [], []
    with forward_context(ForwardContext(DenseAttention())):
        for _ in range(depth):
            logits, states = forward(head, tokens, start, states, **fields)
            best = logits.argmax()
            drafts.append(int(best if head.hot_token_id is None else head.hot_token_id[best]))
            all_logits.append(logits)
            tokens, start, states, fields = drafts[-1:], start + len(tokens), states[-1:], {}
    return {"tokens": [first], "drafts": drafts, "logits": torch.stack(all_logits)}


if __name__ == "__main__":
    answer_cases(first_round)
