"""A disaggregated prefill/decode serving cluster for looped and dense language models."""
