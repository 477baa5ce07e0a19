# Fine-tunes DeepSeek-V3's own MTP layer for several draft steps, on one 80 GB GPU.
# For R1, V3.1, V3.2 or GLM, change target.model.
output_dir: runs/deepseek-v3-mtp
target:
  model: deepseek-ai/DeepSeek-V3-0324
data:
  path: mlabonne/open-perfectblend  # replace it with your own traffic, answered by the target
  max_length: 32768
  samples_per_conversation: 64  # a row's samples share their history, so more of them cost little
  held_out: 0.0005
capture:
  mode: rolling
  disk_gb: 1000
  batch_tokens: 8192
  shard_tokens: 98304  # few enough files for a rolling window to be captured without a pause
draft:
  kind: mtp
  freeze_experts: true  # training them would take over 130 GB, with gradients and optimizer state
train:
  epochs: 1
  learning_rate: 5e-5  # a usual rate for fine-tuning; not tuned on this layer
  pack_rows: 2048
