# @package _global_
# Deep encoder, shallow decoder: the drafter's layers (for an experiment that trains one).
output_dir: outputs/${name}_depth
drafter:
  inherit: nothing  # most of these shapes are not the verifier's, and all must start alike
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model.encoder_layers: 3,6
      model.decoder_layers: 1,2,3
