"""Chat templates: rendering a conversation, and finding out what a template can write."""
