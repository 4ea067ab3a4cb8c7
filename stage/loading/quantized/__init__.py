"""Low-bit weights: rounding them at load, and reading them from quantised checkpoints."""
