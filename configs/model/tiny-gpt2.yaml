defaults:
  - random_schema
  - _self_

config:
  model_type: gpt2
  vocab_size: 256
  n_embd: 64
  n_layer: 2
  n_head: 4
  n_positions: 512
  bos_token_id: 1
  eos_token_id: 2
