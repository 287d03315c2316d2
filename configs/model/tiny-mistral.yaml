defaults:
  - tiny-llama
  - _self_

config:
  model_type: mistral
  sliding_window: 16
