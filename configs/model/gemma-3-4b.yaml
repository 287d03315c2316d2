defaults:
  - schema
  - _self_

source: google/gemma-3-4b-it
