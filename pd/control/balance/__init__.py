"""Measures what the cluster is short of, says so, and moves workers to the role that needs them."""
