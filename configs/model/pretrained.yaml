# Any checkpoint: set model.source.
defaults:
  - schema
  - _self_
