defaults:
  - schema
  - _self_

source: mistralai/Mixtral-8x7B-v0.1
