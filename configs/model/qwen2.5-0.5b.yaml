defaults:
  - schema
  - _self_

source: Qwen/Qwen2.5-0.5B
