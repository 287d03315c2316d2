defaults:
  - schema
  - _self_

source: Qwen/Qwen3-0.6B
