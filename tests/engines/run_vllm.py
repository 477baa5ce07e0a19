"""Runs under the engine's Python: serves a head in vLLM and records what it drafts."""

import PIL.Image
import torch
import towers_on_cpu  # noqa: F401 (it patches on import)
from forking import answer_cases
from vllm import LLM, ModelRegistry, SamplingParams
from vllm.model_executor.models import deepseek_eagle3, mistral_large_3_eagle  # noqa: F401 (imported before the forks)
from vllm.v1.worker import cpu_model_runner, cpu_worker  # noqa: F401

# vLLM 0.32 loads no head of this class, for want of an attribute. The source of 0.35 has that mended.
mistral_large_3_eagle.EagleMistralLarge3Model.is_fused_shared_expert_enabled = False


def register_pixtral():
    """vLLM would inspect the class in a new process, which lacks the patches of `towers_on_cpu`."""
    from vllm.model_executor.models.pixtral import PixtralForConditionalGeneration

    ModelRegistry.register_model("PixtralForConditionalGeneration", PixtralForConditionalGeneration)


def serve(case):
    if case.get("modality") == "image":
        register_pixtral()
    llm = LLM(
        model=case["target"],
        dtype="float32",
        enforce_eager=True,
        attention_backend=case["backend"],
        compilation_config={"custom_ops": ["none"]},  # the CPU rotary op gives an MLA model wrong tokens
        max_model_len=256,
        max_num_seqs=4,
        max_num_batched_tokens=256,
        kv_cache_memory_bytes=64 << 20,
        skip_tokenizer_init="modality" not in case,
        skip_mm_profiling=True,
        enable_prefix_caching=False,
        disable_log_stats=False,
        speculative_config=case["speculative_config"] | {"attention_backend": case["backend"]},
    )
    drafter = llm.llm_engine.model_executor.driver_worker.worker.model_runner.drafter
    drafts, logits = record(drafter, "propose"), record(drafter.model, "compute_logits")
    replies = []
    for prompt in case["prompts"]:
        sampling = SamplingParams(temperature=0, max_tokens=case["max_tokens"], detokenize=False)
        (output,) = llm.generate([request(prompt, case)], sampling, use_tqdm=False)
        tokens = list(output.outputs[0].token_ids)
        replies.append({"tokens": tokens, "drafts": torch.cat(drafts), "logits": torch.cat(logits)})
        drafts.clear()
        logits.clear()
    counters = {
        metric.name.removeprefix("vllm:spec_decode_"): getattr(metric, "values", None) or metric.value
        for metric in llm.get_metrics()
        if metric.name.startswith("vllm:spec_decode_")
    }
    return {"replies": replies, "counters": counters}


def request(prompt, case):
    """A prompt is its token ids, or those and the files of its images."""
    if isinstance(prompt, list):
        return {"prompt_token_ids": prompt}
    images = list(map(PIL.Image.open, prompt["images"]))
    if case["modality"] == "vision_chunk":  # Kimi's
        images = [{"type": "image", "image": image, "uuid": None} for image in images]
    return {"prompt_token_ids": prompt["ids"], "multi_modal_data": {case["modality"]: images}}


def record(owner, name):
    """The list that gathers the results of a method."""
    method, results = getattr(owner, name), []

    def recorded(*arguments, **options):
        result = method(*arguments, **options)
        results.append(result.clone())
        return result

    setattr(owner, name, recorded)
    return results


if __name__ == "__main__":
    answer_cases(serve)
