# Kimi-K2.6 on one 80 GB GPU: the target is streamed, and training features stay in host memory.
# nvidia/Kimi-K2.6-NVFP4 works too. Take the one that will be served.
output_dir: runs/kimi-k2.6
target:
  model: moonshotai/Kimi-K2.6
  trust_remote_code: false  # set it to true once you trust the tokenizer's Python code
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
