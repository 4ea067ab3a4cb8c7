"""Grammars for llguidance, which make a reply fit a format or call a tool."""
