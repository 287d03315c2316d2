"""RMS norms and LayerNorm."""
