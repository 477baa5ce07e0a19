# DeepSeek-V3.1 on one 80 GB GPU: the target is streamed, and training features stay in host memory.
output_dir: runs/deepseek-v3.1
target:
  model: deepseek-ai/DeepSeek-V3.1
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
train:
  epochs: 1
