defaults:
  - cnndm
  - _self_

train: xsum/train
valid: xsum/validation
test: xsum/test
source: document
target: summary
