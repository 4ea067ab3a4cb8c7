"""Applying penalties to logits, drawing tokens and computing log-probs."""
