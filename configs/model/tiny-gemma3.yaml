defaults:
  - tiny-llama
  - _self_

config:
  model_type: gemma3_text
  head_dim: 16
  sliding_window: 16
  sliding_window_pattern: 2
  query_pre_attn_scalar: 16
