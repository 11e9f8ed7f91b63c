# Continue RoBERTa on a domain's text, for three passes over it.
#
#   accelerate launch -m mlmkit train domain-adaptation data.train=corpus/
#
# To see what the model forgets, add data.validation=general.txt data.holdout=0.05. For billions of tokens, take the
# settings of "Don't Stop Pretraining":
#   optimizer.lr=5e-4 training.batch_size=2048 training.steps=12500
version: 1
model:
  pretrained: FacebookAI/roberta-base
data: {join: true, max_length: 512}
optimizer: {lr: 5e-5, schedule: linear, warmup: 0.06}
training: {epochs: 3, eval_every: 0.1, save_every: 500}
