"""Families in which every token runs each layer once, with all its weights."""
