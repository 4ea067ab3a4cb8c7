"""`pdloop bench`: load for any OpenAI-style server. It imports nothing, so `--help` stays quick."""
