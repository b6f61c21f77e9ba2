# `-m hydra/launcher=slurm` submits a sweep's jobs as one SLURM array. It needs the extra `slurm`.
defaults:
  - submitit_slurm

name: ${name}
timeout_min: 1440
signal_delay_s: 600  # before the time limit, a job saves and is requeued
max_num_timeout: 6
cpus_per_task: 8
gpus_per_node: 1
array_parallelism: 16
