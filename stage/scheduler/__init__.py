"""Decides which sequences run next, and on which pages. No tensors live here."""
