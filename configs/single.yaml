# No hand-off: one worker on all the cores, with short chunks so that prompts delay streams little.
model: HuggingFaceTB/SmolLM2-135M-Instruct
both: 1
max_num_batched_tokens: 64
