defaults:
  - schema
  - _self_

source: Qwen/Qwen2-57B-A14B
