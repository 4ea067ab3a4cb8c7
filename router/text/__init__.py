"""Text: the tokenizer, chat templates, the detokenizer, stop strings, parsers and grammars."""
