"""The places from which an engine loads cached pages: its peers, host memory and a disk."""
