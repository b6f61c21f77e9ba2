# @package _global_
# Train the toy drafter with the loss in examples/focal_loss.py.
defaults: [toy_drafter, _self_]

name: focal_loss
module:
  _target_: examples.focal_loss.FocalDrafter
  gamma: 2.0
