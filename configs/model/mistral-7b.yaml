defaults:
  - schema
  - _self_

source: mistralai/Mistral-7B-v0.1
