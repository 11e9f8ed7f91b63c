# Continue Chinese BERT with whole words masked, not single characters.
#
#   accelerate launch -m mlmkit train chinese data.train=corpus.jsonl
#
# ICU's dictionary finds the words, so there is no reference file to make.
version: 1
model:
  pretrained: google-bert/bert-base-chinese
data: {max_length: 512}
optimizer: {lr: 1e-4, schedule: linear, warmup: 0.1}
training: {epochs: 3}
