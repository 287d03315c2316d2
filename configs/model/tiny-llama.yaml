# Random weights and no download. The other tiny presets build on this one.
defaults:
  - random_schema
  - _self_

config:
  model_type: llama
  vocab_size: 256
  hidden_size: 64
  intermediate_size: 96
  num_hidden_layers: 2
  num_attention_heads: 4
  num_key_value_heads: 2
  max_position_embeddings: 512
