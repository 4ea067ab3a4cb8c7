"""Families in which a token chooses a few of a layer's MLPs."""
