import json
import shutil

import pytest
import torch

from benchmarks.tiny_targets import END, FAMILIES, load_oracle
from eagle3_mla.errors import UserError
from eagle3_mla.model.decoding.plain import DecoderSettings, PlainDecoder, Request
from eagle3_mla.model.decoding.scheduler import generate_all
from eagle3_mla.model.kernels.experts import gathered, grouped, looped
from eagle3_mla.model.kernels.linear import keep_compute_copy
from eagle3_mla.model.kernels.routing import router_logits
from eagle3_mla.model.layers.attention_scope import PackedScope
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.model.target.loading import load_target

CPU = [torch.device("cpu")]


def random_prompts(lengths, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(256, (length,), generator=generator) for length in lengths]


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_packed_logits_and_aux_states_equal_transformers_on_each_sequence_alone(tiny_target, family):
    target, oracle = (
        load_target(ModelWeights(str(tiny_target(family))), devices=CPU),
        load_oracle(tiny_target(family)),
    )
    lengths = [5, 70, 19]  # both sides of longrope's switch
    prompts = random_prompts(lengths)
    states = target(torch.cat(prompts)[None], PackedScope.of(lengths, target.rope), aux_layers=(0, 2, 7))
    for prompt, aux, final in zip(
        prompts, states.aux.split(lengths, 1), states.final.split(lengths, 1), strict=True
    ):
        expected = oracle(prompt[None], output_hidden_states=True)
        wanted_aux = torch.cat([expected.hidden_states[s] for s in (0, 2, 7)], -1)
        torch.testing.assert_close(aux, wanted_aux, atol=5e-5, rtol=1e-4)
        torch.testing.assert_close(target.lm_head(final), expected.logits, atol=5e-5, rtol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_batched_greedy_decoding_equals_transformers_generate(tiny_target, family):
    oracle = load_oracle(tiny_target(family))
    prompts = random_prompts([1, 40, 9, 45, 150, 10])
    requests = [Request(prompt.tolist(), 4 + 2 * index) for index, prompt in enumerate(prompts)]
    settings = DecoderSettings(batch_size=4, max_length=180, stop_tokens=(END,), prefill_tokens=130)
    replies = generate_all(
        PlainDecoder(load_target(ModelWeights(str(tiny_target(family))), devices=CPU), settings), requests
    )
    for prompt, reply in zip(prompts, replies, strict=True):
        expected = oracle.generate(prompt[None], max_new_tokens=reply.request.max_new_tokens, do_sample=False)
        assert reply.tokens == expected[0, len(prompt) :].tolist()


@torch.no_grad()
def test_the_three_ways_to_run_experts_agree(tiny_target):
    moe = load_target(ModelWeights(str(tiny_target("v3"))), devices=CPU).layers[3].mlp
    x = torch.randn(3, 32, generator=torch.Generator().manual_seed(0))
    inputs = x, *moe.gate(x), moe.experts.gate_up_proj, moe.experts.down_proj
    torch.testing.assert_close(gathered(*inputs), looped(*inputs))
    torch.testing.assert_close(grouped(*inputs), looped(*inputs))


def test_the_routers_logits_are_not_rounded_to_the_type_of_its_inputs():
    x, weight = torch.tensor([[1.0, 2**-12]]).bfloat16(), torch.ones(1, 2).bfloat16()
    assert router_logits(x, weight).item() == router_logits(x, weight.float()).item() == 1 + 2**-12


def test_trained_experts_run_on_their_compute_copies_and_get_float32_gradients(tiny_target):
    moe = load_target(ModelWeights(str(tiny_target("v3"))), devices=CPU).layers[3].mlp
    x, experts = torch.randn(20, 32, generator=torch.Generator().manual_seed(0)), moe.experts.requires_grad_()
    routing, weights = moe.gate(x), list(experts.parameters())
    expected = torch.autograd.grad(experts(x, *routing).square().sum(), weights)
    for weight in weights:
        weight.grad = torch.zeros_like(weight)
        keep_compute_copy(weight, torch.bfloat16)
        weight.data.fill_(torch.nan)  # only the copy may be read
    with torch.autocast("cpu", torch.bfloat16):
        experts(x, *routing).square().sum().backward()
    for weight, gradient in zip(weights, expected, strict=True):
        assert (weight.grad - gradient).norm() < 0.03 * gradient.norm()


@pytest.mark.gpu
@torch.no_grad()
def test_the_grouped_kernel_equals_running_each_expert_by_itself(tiny_target):
    moe = (
        load_target(ModelWeights(str(tiny_target("v3"))), "bfloat16", [torch.device("cuda", 0)]).layers[3].mlp
    )
    x = torch.randn(3, 32, dtype=torch.bfloat16, device="cuda")  # six pairs leave experts unused
    inputs = x, *moe.gate(x), moe.experts.gate_up_proj, moe.experts.down_proj
    expected = looped(*inputs)
    assert (grouped(*inputs) - expected).norm() < 0.03 * expected.norm()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gpt2"}, "gpt2"),
        ({"hidden_act": "gelu"}, "hidden_act is gelu"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "RoPE type dynamic"),
        ({"hidden_size": None}, "wrong value"),
        ({"kv_lora_rank": 24}, "config implies"),
        ({"num_hidden_layers": 9}, "no tensor model.layers.8"),
    ],
)
def test_a_target_that_cannot_be_run_is_refused_by_name(tiny_target, tmp_path, change, message):
    folder = shutil.copytree(tiny_target("v3"), tmp_path / "target")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | change))
    with pytest.raises(UserError, match=message):
        load_target(ModelWeights(str(folder)))
