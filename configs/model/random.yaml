# Random weights in any architecture: set model.config to the path of a config.json.
defaults:
  - random_schema
  - _self_
