"""Families that run a block of layers several times for each token."""
