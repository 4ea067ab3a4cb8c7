"""The `pdloop` command."""
