defaults:
  - schema
  - _self_

source: google/gemma-2-9b
