# Continue ModernBERT from its published weights, on a domain's text.
#
#   accelerate launch -m mlmkit train modernbert-adaptation data.train=corpus/
#
# It masks 30%, as ModernBERT's own pretraining did. The result still takes 8,192 tokens; if your task's texts are that
# long, train on such ones too, with data.max_length=8192 data.join=false. For the large model, add
#   model.pretrained=answerdotai/ModernBERT-large
version: 1
model:
  pretrained: answerdotai/ModernBERT-base
data: {join: true, max_length: 1024}
masking: {rate: 0.3}
optimizer: {lr: 5e-5, schedule: linear, warmup: 0.06}
training: {epochs: 3}
