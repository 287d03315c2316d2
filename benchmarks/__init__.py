"""modelzoo beside its peers and the hardware's floor. Run `python -m benchmarks --help`."""
