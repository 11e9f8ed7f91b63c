# RoBERTa-base from scratch, with a byte-level tokenizer trained on your corpus.
#
#   accelerate launch -m mlmkit train roberta-base data.train=corpus/
#
# The settings of fairseq's pretraining example. With a smaller batch, lower the rate too.
version: 1
model:
  type: roberta
  config: {type_vocab_size: 1, layer_norm_eps: 1e-5}
tokenizer:
  train: {kind: byte-bpe, vocab_size: 50265}
data: {join: true, max_length: 512}
optimizer: {lr: 5e-4, schedule: linear, warmup: 10000, betas: [0.9, 0.98], eps: 1e-6, weight_decay: 0.01}
training: {steps: 125000, batch_size: 2048, log_every: 50, eval_every: 1000, save_every: 1000}
