# @package _global_
# The toy pair, under the strict rule and under a rule of one's own.
defaults: [toy_eval, _self_]

name: min_p
evaluation:
  systems:
    - specdec
    - name: min_p
      rule:
        _target_: examples.min_p.MinP
        share: 0.3
