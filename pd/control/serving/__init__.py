"""Finds and checks what the cluster serves: the model, its adapters, and new weights."""
