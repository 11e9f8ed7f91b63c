# The best encoder that we know how to train from scratch in a fixed time on one GPU.
#
#   mlmkit train fast data.train=corpus/ training.duration=4h
#
# It was tuned with a 4-layer model on a CPU (docs/performance.md). The size, batch and rate here are scaled up
# from those, and have not been tuned on a GPU.
version: 1
model:
  type: modernbert
  init: primed
  config:
    hidden_size: 512
    intermediate_size: 768
    num_hidden_layers: 13
    num_attention_heads: 8
    # 0.8 / √hidden_size
    initializer_range: 0.035
tokenizer:
  train: {kind: byte-bpe, vocab_size: 32768}
data: {join: true, max_length: 512}
masking: {rate: 0.3}
optimizer: {name: muon, lr: 2e-3, weight_decay: 0.1, schedule: wsd, warmup: 0.02, decay: 0.5}
training: {duration: 1h, batch_tokens: 131072, batch_ramp: 0.3, log_every: 20, eval_every: 1000, save_every: 1000}
