"""The one HTTP client, which the commands, the Python API and the benchmark share."""
