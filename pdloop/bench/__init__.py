"""`pdloop bench`, which measures any OpenAI-style server under load."""
