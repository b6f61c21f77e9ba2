# Arguments of Lightning's Trainer; `null` is its default. Training is counted in updates. `+trainer.KEY` adds any other.
max_steps: null
max_time: null  # for each start, as "DD:HH:MM:SS"
accelerator: auto
devices: 1  # on each node; torchrun and srun set this and num_nodes
num_nodes: null
strategy: null
precision: auto  # mixed precision where the device is fast at it
accumulate_grad_batches: null  # or optimisation.tokens_per_update
gradient_clip_val: 3.0
val_check_interval: 1000  # updates; the last is validated too
limit_val_batches: null
num_sanity_val_steps: 0
log_every_n_steps: null
deterministic: null
profiler: null
enable_progress_bar: true
