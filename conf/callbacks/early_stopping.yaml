# Stop when five validations in a row bring no better score. A summariser's monitor is valid/rouge2.
early_stopping:
  _target_: lightning.pytorch.callbacks.EarlyStopping
  monitor: valid/${if_set:${oc.select:model.block_size,null},tokens_per_round,bleu}
  mode: max
  patience: 5
  check_on_train_epoch_end: false
