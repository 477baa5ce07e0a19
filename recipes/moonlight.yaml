# Moonlight on one 80 GB GPU. It fits beside the head, so no training features are written.
output_dir: runs/moonlight
target:
  model: moonshotai/Moonlight-16B-A3B-Instruct
  trust_remote_code: false  # set it to true once you trust the tokenizer's Python code
data:
  path: mlabonne/open-perfectblend  # replace it with your own traffic, answered by the target
  max_length: 4096
  held_out: 0.0005
capture:
  mode: online
  batch_tokens: 8192
train:
  epochs: 2
