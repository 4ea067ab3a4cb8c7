"""The tokenizer, chat templates, the detokenizer and stop strings."""
