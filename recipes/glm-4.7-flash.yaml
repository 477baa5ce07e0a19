# GLM-4.7-Flash on one 80 GB GPU, which the target and the head take in turns.
# SGLang can serve the head; vLLM 0.35 takes no EAGLE-3 head for this model.
output_dir: runs/glm-4.7-flash
target:
  model: zai-org/GLM-4.7-Flash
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
train:
  epochs: 1
