"""KV pages: their layout and their accounting. No tensors live here."""
