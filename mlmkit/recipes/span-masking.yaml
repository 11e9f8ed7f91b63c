# BERT-base from scratch with SpanBERT's masks: runs of 1 to 10 whole words.
#
#   accelerate launch -m mlmkit train span-masking data.train=corpus/
#
# Only the masks are SpanBERT's; its span-boundary head is not part of a stock model. For MacBERT's n-grams,
# add 'masking.spans.weights=[4, 3, 2, 1]'.
version: 1
extends: bert-base
tokenizer:
  pretrained: google-bert/bert-base-cased
masking:
  spans: {geometric: 0.2, max_words: 10}
