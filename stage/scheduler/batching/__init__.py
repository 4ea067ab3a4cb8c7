"""What goes into the next batch: the policies, the token budget, and what a batch will cost."""
