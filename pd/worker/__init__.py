"""One worker process: its main loop, its watchdog, and the spec that it starts from."""
