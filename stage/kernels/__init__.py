"""The few operations that models are written against.

`base` defines them, `reference` implements them in plain torch, and `cpu` and `gpu` are tuned.
"""
