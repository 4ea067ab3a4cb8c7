"""Bringing a stage up: opening a checkpoint, planning its memory, and warming an engine up."""
