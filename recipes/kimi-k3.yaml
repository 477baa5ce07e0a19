# A DSpark head for Kimi-K3 on one 80 GB GPU.
# The target is streamed, and training features stay in host memory.
# All 1.56 TB of weights are read again and again, so the disk's speed decides the time: see `plan`.
output_dir: runs/kimi-k3
target:
  model: moonshotai/Kimi-K3
  trust_remote_code: false  # set it to true once you trust the tokenizer's Python code
  aux_state: mixture  # the one that every engine can give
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
  aux_layers: [3, 24, 48, 72, 90]  # as the published heads read them
train:
  epochs: 1
  recompute: true  # this and the next let a sample of 32,768 tokens fit 80 GB
  pack_rows: 2048
