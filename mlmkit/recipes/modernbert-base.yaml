# ModernBERT-base from scratch, at the scale of its published 1,024-token phase.
#
#   accelerate launch -m mlmkit train modernbert-base data.train=corpus/
#
# The authors spent about 1,500 H100 hours on this. It differs from their run in using AdamW for StableAdamW,
# and in ending with the 1 − √ decay, which they applied after extending the context.
version: 1
model:
  type: modernbert
tokenizer:
  pretrained: answerdotai/ModernBERT-base
data: {join: true, max_length: 1024}
masking: {rate: 0.3, eval_rate: 0.15}
# While the batch is still small, 3,300 steps are about 3B tokens; the ramp takes about 50B.
optimizer: {lr: 8e-4, schedule: wsd, warmup: 3300, decay: 0.03, betas: [0.9, 0.98], eps: 1e-6}
training: {tokens: 1.7e12, batch_size: 4608, batch_ramp: 19000, log_every: 20, eval_every: 1000, save_every: 1000}
