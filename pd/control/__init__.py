"""Supervising, restarting and scaling the workers."""
