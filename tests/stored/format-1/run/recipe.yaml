version: 1
output_dir: run
seed: 0
model:
  type: bert
  config:
    hidden_size: 4
    num_hidden_layers: 1
    num_attention_heads: 1
    intermediate_size: 8
    hidden_dropout_prob: 0.0
    attention_probs_dropout_prob: 0.0
  new_head: false
tokenizer:
  train:
    kind: wordpiece
    vocab_size: 80
    special_tokens: []
    lowercase: false
    strip_accents: false
    sample_characters: 1000000000
data:
  document: paragraph
  encoding: utf-8
  train:
  - document: paragraph
    encoding: utf-8
    path: text.txt
    split: train
  validation: []
  holdout: 0.05
  holdout_tokens: 250000
  join: false
  max_length: 32
masking:
  unit: word
  rate: 0.15
  eval_rate: 0.15
  mask_replace_prob: 0.8
  random_replace_prob: 0.1
  replace_per: word
  protect: []
optimizer:
  name: muon
  lr: 0.05
  betas:
  - 0.9
  - 0.98
  eps: 1.0e-06
  weight_decay: 0.01
  clip: 1.0
  schedule: linear
  warmup: 0.0
  decay: 0.2
training:
  steps: 4
  batch_size: 2
  batch_ramp: 0.0
  precision: auto
  packing: true
  compile: auto
  activation_checkpointing: false
  log_every: 1
  eval_every: 200
  save_every: 200
  keep_checkpoints: 2
  keep_best: false
report:
  samples: 0
  trackers: []
