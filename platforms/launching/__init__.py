"""What all kernel sets share in reaching a launch: lazy imports, repeats and tracers."""
