# DeepSeek-V2-Lite on one 80 GB GPU. It fits beside the head, so no training features are written.
output_dir: runs/deepseek-v2-lite
target:
  model: deepseek-ai/DeepSeek-V2-Lite-Chat
data:
  path: mlabonne/open-perfectblend  # replace it with your own traffic, answered by the target
  max_length: 32768
  samples_per_conversation: 64  # a row's samples share their history, so more of them cost little
  held_out: 0.0005
capture:
  mode: online
  batch_tokens: 8192
train:
  epochs: 2
