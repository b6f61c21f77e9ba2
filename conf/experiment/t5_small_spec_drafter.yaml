# @package _global_
# Train the paper's Spec-Drafter for t5-small, on its translations of Multi30k's captions.
defaults:
  - multi30k_ende_drafter
  - _self_

name: t5_small_spec_drafter
verifier:
  path: google-t5/t5-small
drafter:
  path: ${output_dir}/model  # for task=evaluate afterwards
  inherit: nothing  # its layers are not T5's
decoding:
  prefix: "translate English to German: "
model:
  block_size: 5
  decoder_layers: 2
distill:
  recombined: 0
evaluation:
  systems: [greedy, specdec]
