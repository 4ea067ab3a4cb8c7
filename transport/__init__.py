"""Bytes between processes: messages over ZeroMQ or socket pairs, and memory reads over NIXL."""
