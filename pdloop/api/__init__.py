"""The Python API: a client of a cluster that it starts in child processes.

The user's process imports only from `pdloop`, so the user's own `router.py` stays importable.
"""
