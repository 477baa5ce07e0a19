# Kimi-K2.5 on a cluster: one node runs the target in vLLM while the others train.
# No training features are stored.
# `eagle3-mla plan kimi-k2.5-cluster` prints the server's command. Set capture.url to its address, and
# capture.server_dir to a folder that all nodes share.
output_dir: runs/kimi-k2.5-cluster
target:
  model: moonshotai/Kimi-K2.5
  trust_remote_code: false  # set it to true once you trust the tokenizer's Python code
data:
  path: mlabonne/open-perfectblend  # replace it with your own traffic, answered by the target
  max_length: 32768
  samples_per_conversation: 64  # a thinking model needs a sample for each turn
  held_out: 0.0005
capture:
  backend: vllm
  url: http://127.0.0.1:8000
  mode: online
  concurrency: 8
train:
  epochs: 2
  batch_labels: 65536
