# @package _global_
# flan-t5-base fixes the grammar of JFLEG's sentences, drafting by copying from them.
name: flan_t5_jfleg
task: evaluate
verifier:
  path: google/flan-t5-base
drafter:
  path: copy
decoding:
  prefix: "Fix the grammar: "
data:
  valid: jfleg/dev
  test: jfleg/test
  source: src
  target: ref0
  limit: 100
evaluation:
  systems: [greedy, specdec]
