# The reference: what two slow cores make of a small target in under two hours, data included.
# SmolLM2 has no MLA, so this head is for eval-accept only.
output_dir: runs/smollm2
target:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  dtype: bfloat16  # on a CPU without bfloat16 instructions, float32 is faster
data:
  path: builtin:quickstart  # only its prompts: the answers are written anew, and longer
  max_length: 288
  held_out: 0.03
  regenerate:
    self_prompts: 5120
    prompt_tokens: 64
    max_new_tokens: 160
    temperature: 0
    batch_size: 256
    record_features: true
draft:
  aux_layers: [2, 8, 15, 20, 24, 27, 29]
  vocab_size: 16384
train:
  epochs: 2
  batch_labels: 2048
  pack_rows: 1200  # a CPU is fastest while a pass stays in its cache
  ttt_steps: 3
  loss: lk_hybrid
  sampled_vocabulary: 2560
  weight_decay: 0.1
  save_every: 200
