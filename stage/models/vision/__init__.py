"""The towers that turn images into tokens of a language model."""
