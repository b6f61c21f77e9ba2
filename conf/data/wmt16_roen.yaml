defaults:
  - wmt16_enro
  - _self_

source: ro
target: en
