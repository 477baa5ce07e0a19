# A DSpark head for DeepSeek-V3 on one 80 GB GPU.
# The target is streamed, and training features stay in host memory.
output_dir: runs/deepseek-v3-dspark
target:
  model: deepseek-ai/DeepSeek-V3-0324
data:
  path: mlabonne/open-perfectblend  # replace it with your own traffic, answered by the target
  max_length: 32768
  samples_per_conversation: 64  # a row's samples share their history, so more of them cost little
  held_out: 0.0005
capture:
  mode: online
  disk_gb: 1000  # used only if you set mode=rolling
  passes: 2
  whole_conversations: true
  batch_tokens: 8192
  shard_tokens: 98304  # few enough files for a rolling window to be captured without a pause
draft:
  kind: dspark
train:
  epochs: 1
  recompute: true  # these three let a sample of 32,768 tokens fit 80 GB, with 128 attention heads
  pack_rows: 512
  pack_tokens: 8192
