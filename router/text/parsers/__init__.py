"""Parsers that turn a reply's text, as it arrives, into reasoning, text and tool calls."""
