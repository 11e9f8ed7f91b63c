# BERT-base from scratch with whole-word masking and the original vocabulary.
#
#   accelerate launch -m mlmkit train bert-base data.train=corpus/
#
# The published optimizer settings and length. There is no next-sentence task, and all steps use 512 tokens.
version: 1
model:
  type: bert
tokenizer:
  pretrained: google-bert/bert-base-uncased
data: {join: true, max_length: 512}
optimizer: {lr: 1e-4, schedule: linear, warmup: 10000, betas: [0.9, 0.999], eps: 1e-6, weight_decay: 0.01, clip: 1}
training: {steps: 1000000, batch_size: 256, log_every: 100, eval_every: 5000, save_every: 5000}
