# @package _global_
# Any recipe in a few updates, with tiny models and generated text, offline.
smoke: true
output_dir: outputs/smoke/${name}
data:
  train: null  # a split that is not given is generated
  valid: null
  test: null
  limit: 8
  vocab_size: 300
  batch_tokens: 256
model:
  width: 32
  heads: 2
  feed_forward: 64
  encoder_layers: 1
  decoder_layers: 1
decoding:
  min_new_tokens: 3
  max_new_tokens: 12
optimisation:
  tokens_per_update: 512
  warmup_steps: 2
distill:
  shard_size: 128
  keep_unfinished: true  # a model this young seldom stops
export:
  average: 2
validation:
  keep_best: 2
checkpoint_every: 2
trainer:
  max_steps: 4
  val_check_interval: 2
  log_every_n_steps: 1
