"""The state that sampling keeps for each slot, and the log-probs of tokens."""
