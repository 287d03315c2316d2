defaults:
  - tiny-llama
  - _self_

config:
  model_type: qwen3_moe
  num_experts: 4
  num_experts_per_tok: 2
  moe_intermediate_size: 32
