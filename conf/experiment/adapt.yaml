# @package _global_
# Train a drafter for verifier.path on the sources in input, within trainer.max_time.
name: adapt
task: adapt
drafter:
  path: ${output_dir}/model  # for task=evaluate and task=generate afterwards
data:
  batch_tokens: 800
optimisation:
  learning_rate: 1e-2
  weight_decay: 0.05
trainer:
  max_time: "00:00:30:00"
  gradient_clip_val: 1.0
