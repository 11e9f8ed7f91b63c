# The best encoder that we know how to train from scratch in a given time, on a laptop or on several GPUs.
#
#   mlmkit train fast data.train=corpus/ training.duration=10m
#
# The model's shape, the vocabulary, the sequence length, the batch and the learning rate follow from the devices'
# speed, the duration and the corpus's size. Any of them that you set stays as you set it. The rule was fitted on
# CPUs, and for GPUs it is extrapolated to published runs (docs/fast.md).
version: 1
model: {type: modernbert, init: primed, auto_size: true}
tokenizer:
  train: {kind: byte-bpe}
data: {join: true}
masking: {rate: 0.3}
optimizer: {name: muon, weight_decay: 0.1, schedule: wsd, warmup: 0.02, decay: 0.5}
training: {duration: 1h, log_every: 20, eval_every: 0.1, save_every: 1000}
