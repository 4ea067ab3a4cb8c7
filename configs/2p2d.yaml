# Two workers of each role, for four cores or more, with a bound on each one's memory.
model: HuggingFaceTB/SmolLM2-360M-Instruct
served_model_name: smollm2
prefill: 2
decode: 2
kv_tokens: 16384
max_model_len: 4096

handoff:
  lease_timeout_s: 20
