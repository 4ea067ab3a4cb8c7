"""Turns a scheduled batch into calls on the device."""
