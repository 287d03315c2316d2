# The checkpoint's generation_config.json decides.
defaults:
  - schema
  - _self_
