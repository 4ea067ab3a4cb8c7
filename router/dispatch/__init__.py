"""The life of a request in the router: admission limits, attempts on workers, and resuming."""
