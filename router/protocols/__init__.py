"""The APIs: request bodies in, replies out. Whole and streamed replies share the same deltas."""
