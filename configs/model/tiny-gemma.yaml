defaults:
  - tiny-llama
  - _self_

config:
  model_type: gemma
  head_dim: 16
