# Continue XLM-R on several languages, with the small ones drawn more often.
#
#   accelerate launch -m mlmkit train multilingual 'data.train=[en/, sw/, th/]'
#
# Give one source for each language. At temperature 1 each is drawn in proportion to its size; 3.33 is
# XLM-R's exponent of 0.3.
version: 1
model:
  pretrained: FacebookAI/xlm-roberta-base
data: {temperature: 3.33, join: true, max_length: 512}
optimizer: {lr: 1e-4, schedule: linear, warmup: 0.06}
training: {steps: 20000, batch_size: 256, eval_every: 1000, save_every: 1000}
