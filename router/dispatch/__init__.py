"""Seeing each request through: admission limits, attempts on workers, and resuming."""
