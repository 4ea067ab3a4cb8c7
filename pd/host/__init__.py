"""This machine's cores, memory, GPUs and network interfaces."""
