defaults:
  - tiny-llama
  - _self_

config:
  model_type: mixtral
  num_local_experts: 4
