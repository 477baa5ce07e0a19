# A first head for a target that sees images. SmolVLM has no MLA, so this head is for eval-accept only.
output_dir: runs/quickstart-images
target:
  model: HuggingFaceTB/SmolVLM-256M-Instruct
  image_options: {do_image_splitting: false}  # one tile for a picture in place of 17; serve it the same way
data:
  path:  # only their prompts: the target writes the answers
    - {path: "builtin:pictures", weight: 160}
    - {path: "builtin:quickstart", weight: 440, name: text}
  max_rows: 600
  max_length: 256
  regenerate:
    backend: local
    max_new_tokens: 96
    temperature: 0
    batch_size: 128
    record_features: true
draft:
  vocab_size: 8192
train:
  epochs: 1
  batch_labels: 768
  ttt_steps: 3
  save_every: 50
