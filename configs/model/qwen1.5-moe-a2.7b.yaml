defaults:
  - schema
  - _self_

source: Qwen/Qwen1.5-MoE-A2.7B
