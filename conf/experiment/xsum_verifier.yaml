# @package _global_
# BART-base, fine-tuned on a larger BART's summaries of XSum.
defaults:
  - cnndm_verifier
  - _self_
  - override /data: xsum

name: xsum_verifier
distill:
  teacher: facebook/bart-large-xsum
  num_beams: 6
decoding:
  max_new_tokens: 61
  min_new_tokens: 10
  length_penalty: 1.0
trainer:
  max_steps: 15000
