hydra:
  searchpath:
    - pkg://modelzoo.configs

defaults:
  - model: tiny-llama
  - sampling: greedy
  - engine: default
  - _self_

seed: 0
prompt: [1, 2, 3]
sampling:
  max_new_tokens: 8
