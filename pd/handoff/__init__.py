"""Moving a prompt's KV from one worker to another.

Decode pulls. A NIXL transfer cannot be cancelled, so a push could land in pages that already
belong to someone else; with a pull, the only process that writes to a pool is its owner.

`exporter` and `importer` are the two state machines, free of I/O. `connector` runs them
on rank 0, and `group_reader` has every rank read its own heads.
"""
