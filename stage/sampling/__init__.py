"""Applies penalties to logits, draws tokens and computes log-probs."""
