# Acceptance lengths that others have published, with the target's own token counted. Each is for a chain.
# `name` matches the end of a target's name. `sizes` are its layers, hidden size and routed experts.
- target: Kimi-K2
  name: kimi-k2(-instruct.*)?
  sizes: [61, 7168, 384]
  heads:
    - head: SpecForge's EAGLE-3
      drafts: 3
      lengths: {MT-Bench: 2.39, HumanEval: 3.36, MATH500: 3.47}
      source: the SpecBundle results in github.com/sgl-project/SpecForge
- target: Kimi-K2.5
  name: kimi-k2\.5(-.*)?
  sizes: [61, 7168, 384]
  heads:
    - head: lightseekorg/kimi-k2.5-eagle3-mla
      drafts: 3
      lengths: {MT-Bench: 2.94, HumanEval: 2.97, GSM8K: 3.02}
      source: huggingface.co/lightseekorg/kimi-k2.5-eagle3-mla
- target: Kimi-K2.6
  name: kimi-k2\.6(-.*)?
  sizes: [61, 7168, 384]
  heads:
    - head: lightseekorg/kimi-k2.6-eagle3-mla
      drafts: 3
      lengths: {MT-Bench: 2.62, HumanEval: 3.24, GSM8K: 2.99}
      source: huggingface.co/lightseekorg/kimi-k2.6-eagle3-mla
    - head: lightseekorg/kimi-k2.6-eagle3.1-mla
      drafts: 3
      lengths: {MT-Bench: 2.61, HumanEval: 3.13, GSM8K: 3.20}
      source: huggingface.co/lightseekorg/kimi-k2.6-eagle3.1-mla, with the NVFP4 target
- target: Kimi-K2.7-Code
  name: kimi-k2\.7-code(-.*)?
  sizes: [61, 7168, 384]
  heads:
    - head: lightseekorg/kimi-k2.7-coder-eagle3.1-mla
      drafts: 3
      lengths: {roleplay: 2.26, coding: 2.82, RAG: 2.95}
      source: github.com/lightseekorg/tokenspeed/pull/795, with the NVFP4 target
- target: Kimi-K3
  name: kimi-k3(-.*)?
  sizes: [93, 7168, 896]
  heads:
    - head: lightseekorg/kimi-k3-eagle3-mla
      drafts: 3
      lengths: {MT-Bench: 2.79, HumanEval: 3.29, GSM8K: 3.56}
      source: huggingface.co/lightseekorg/kimi-k3-eagle3-mla, at temperature 1
    - head: Inferact/Kimi-K3-DSpark
      drafts: 7
      lengths: {MT-Bench: 3.14, HumanEval: 5.34, GSM8K: 5.64}
      source: a copy of the card at huggingface.co/Inferact/Kimi-K3-DSpark
- target: DeepSeek-V3
  name: deepseek-v3(-.*)?
  sizes: [61, 7168, 256]
  heads:
    - head: its MTP layer
      drafts: 3
      lengths: {64K-token prompts: 2.44}
      source: LMSYS's blog of 2025-07-17
    - head: its MTP layer
      drafts: 7
      lengths: {as released: 3.20, fine-tuned: 4.83}
      source: arXiv 2602.23881, greedy, as a digest of that paper reports it
- target: DeepSeek-R1
  name: deepseek-r1(-(0528|fp4|nvfp4).*)?
  sizes: [61, 7168, 256]
  heads:
    - head: its MTP layer
      drafts: 3
      lengths: {1K-token prompts: 2.82}
      source: the first tech blog in github.com/NVIDIA/TensorRT-LLM
- target: GLM-5.3
  name: glm-5\.3(-(fp8|nvfp4))?
  sizes: [78, 6144, 256]
  heads:
    - head: its MTP layer
      drafts: 7
      lengths: {MT-Bench: 3.81, HumanEval: 4.85, GSM8K: 5.12}
      source: a copy of the card at huggingface.co/incoai/GLM-5.3-DFlash2, at temperature 1
    - head: incoai/GLM-5.3-DFlash2
      drafts: 7
      lengths: {MT-Bench: 4.19, HumanEval: 5.48, GSM8K: 5.94}
      source: a copy of the card at huggingface.co/incoai/GLM-5.3-DFlash2, at temperature 1
