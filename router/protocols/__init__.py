"""Outputs in the shapes of replies. A whole reply is made of the same pieces as a streamed one."""
