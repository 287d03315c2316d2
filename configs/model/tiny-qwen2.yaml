defaults:
  - tiny-llama
  - _self_

config:
  model_type: qwen2
