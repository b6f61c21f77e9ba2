_target_: specdec.tracking.wandb_logger.WandbLogger
save_dir: ${output_dir}
project: ${oc.env:WANDB_PROJECT,specdec}
entity: null
name: null  # the experiment's, with the job's number in a sweep
group: null  # a sweep makes one for its jobs
tags: []
offline: false  # with no key, or no network, the run is offline anyway
log_model: false  # keep the model's folder as an artifact
