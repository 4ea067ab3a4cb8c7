"""Bytes between processes: messages over ZeroMQ, and memory reads over NIXL."""
