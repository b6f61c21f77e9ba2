# @package _global_
# The paper's summariser: BART-base, fine-tuned on a larger BART's summaries of CNN/DailyMail.
defaults:
  - override /data: cnndm

name: cnndm_verifier
task: train
verifier:
  path: facebook/bart-base
distill:
  teacher: facebook/bart-large-cnn
  num_beams: 4
  batch_size: 16
  shard_size: 1024
decoding:  # stored in the model as its defaults
  max_new_tokens: 141
  min_new_tokens: 55
  length_penalty: 2.0
  no_repeat_ngram_size: 3
data:
  batch_tokens: auto
  limit: 1000  # validation examples
optimisation:
  learning_rate: 3e-5
  warmup_steps: 500
  schedule: linear
  betas: [0.9, 0.999]
  weight_decay: 0.01
  tokens_per_update: 65536
evaluation:
  metric: rouge
validation:
  num_beams: 4
  batch_size: 16
  keep_best: 10
export:
  average: 10
trainer:
  max_steps: 20000
  gradient_clip_val: 0.1
