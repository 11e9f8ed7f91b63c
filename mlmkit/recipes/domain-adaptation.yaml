# Continue RoBERTa on a domain's text, with the settings of "Don't Stop Pretraining".
#
#   accelerate launch -m mlmkit train domain-adaptation data.train=corpus/
#
# These settings are for billions of tokens. For a small task corpus, add
#   optimizer.lr=1e-4 training.batch_size=256 training.epochs=100 data.join=false
version: 1
model:
  pretrained: FacebookAI/roberta-base
data: {join: true, max_length: 512}
optimizer: {lr: 5e-4, schedule: linear, warmup: 0.06}
training: {steps: 12500, batch_size: 2048, eval_every: 500, save_every: 500}
