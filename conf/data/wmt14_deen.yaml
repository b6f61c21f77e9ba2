defaults:
  - wmt14_ende
  - _self_

source: de
target: en
