# @package _global_
# The toy pair, scored by BLEU and by a metric of one's own.
defaults: [toy_eval, _self_]

name: repetition
evaluation:
  metrics:
    - bleu
    - _target_: examples.repetition.Repetition
      order: 1
