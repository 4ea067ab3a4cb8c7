# The default cluster, spelled out: one prefill worker and one decode worker.
model: HuggingFaceTB/SmolLM2-135M-Instruct
prefill: 1
decode: 1
host: 127.0.0.1
port: 8000
