"""The HTTP server, its routes, the API key and the limits on request bodies."""
