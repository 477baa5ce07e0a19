# Fine-tunes Mistral's published EAGLE head on one 80 GB GPU. Needs the `mistral` extra.
# For a new, dense head: draft.init_from=null draft.freeze_experts=false train.learning_rate=null
output_dir: runs/mistral-large-3-eagle
target:
  model: mistralai/Mistral-Large-3-675B-Instruct-2512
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
  kind: eagle
  init_from: mistralai/Mistral-Large-3-675B-Instruct-2512-Eagle
  freeze_experts: true  # training them would take over 130 GB, with gradients and optimizer state
train:
  epochs: 1
  learning_rate: 5e-5  # a usual rate for fine-tuning; not tuned on this head
  pack_rows: 2048
