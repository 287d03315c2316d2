defaults:
  - tiny-llama
  - _self_

config:
  model_type: gemma2
  head_dim: 16
  sliding_window: 16
  query_pre_attn_scalar: 16
