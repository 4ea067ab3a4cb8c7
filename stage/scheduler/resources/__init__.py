"""Keeps count of what sequences and leases hold: pages, slots and recurrent states."""
