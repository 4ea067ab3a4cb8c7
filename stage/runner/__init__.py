"""Turning a scheduled batch into calls on the device."""
