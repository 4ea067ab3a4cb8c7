"""Host memory and a disk as tiers of the prefix cache, and the copies between them and the pool."""
