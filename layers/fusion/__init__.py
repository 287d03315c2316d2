"""Running neighbouring layers as one launch, during an engine's step."""
