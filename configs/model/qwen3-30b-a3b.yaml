defaults:
  - schema
  - _self_

source: Qwen/Qwen3-30B-A3B
