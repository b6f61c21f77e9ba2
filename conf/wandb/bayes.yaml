# A Bayesian search over the Multi30k drafter's recipe, for W&B and not for Hydra:
#   wandb sweep conf/wandb/bayes.yaml
#   wandb agent ENTITY/specdec/SWEEP_ID
project: specdec
program: run.py
method: bayes
run_cap: 40
metric:
  name: valid/tokens_per_round
  goal: maximize
parameters:
  optimisation.learning_rate: {distribution: log_uniform_values, min: 0.0005, max: 0.01}
  masking.glance_start: {distribution: uniform, min: 0.0, max: 0.7}
  masking.glance_end: {distribution: uniform, min: 0.0, max: 0.4}
  masking.decay: {distribution: uniform, min: 0.5, max: 1.0}
  model.decoder_layers: {values: [1, 2, 3]}
command:
  - ${env}
  - ${interpreter}
  - ${program}
  - experiment=multi30k_ende_drafter
  - logger=wandb
  - trainer.max_steps=1000
  - output_dir=outputs/bayes/${oc.env:WANDB_RUN_ID}  # Hydra fills this in, so that each run has its own folder
  - ${args_no_hyphens}
