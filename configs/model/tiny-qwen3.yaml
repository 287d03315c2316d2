defaults:
  - tiny-llama
  - _self_

config:
  model_type: qwen3
  head_dim: 16
