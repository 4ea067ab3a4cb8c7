"""Reading a checkpoint: the hub, the fields of its config, and its tensors."""
