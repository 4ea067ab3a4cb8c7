"""Checkpoints that tests make or find."""
