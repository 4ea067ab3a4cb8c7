# Every key of release 4c2bc0d, none at its default.
model: org/model
revision: v1
prefill: 2
decode: 3
both: 1
routers: 2
tensor_parallel_size: 2
prefill_tp: 4
decode_tp: 1
log_level: warning
log_format: json
cluster:
  lend_cores: false
  lend_below: 1.35
  max_restarts: 6
  restart_backoff_s: 2.0
  drain_timeout_s: 26.0
  interface: eth1
  worker_cpus: 2.0
  worker_gpus: 0.5
  placement_timeout_s: 31.0
ray: auto
host: 0.0.0.0
port: 8001
allowed_origins:
- https://example.org
ssl_certfile: cert.pem
ssl_keyfile: key.pem
served_model_name:
- name
- alias
chat_template: chat.jinja
tool_call_parser: hermes
reasoning_parser: qwen3
placement: adaptive
router:
  worker_silence_s: 2.5
  worker_timeout_s: 9.0
  worker_wait_s: 31.0
  max_crashes: 4
  max_suspect_crashes: 5
  max_handoffs: 3
  avoid_link_s: 11.0
  max_connections: 16385
  max_header_bytes: 65537
  header_timeout_s: 31.0
  keep_alive_s: 621.0
  sse_keep_alive_s: 11.0
  max_body_bytes: 16777217
  max_body_values: 524289
  max_upload_bytes: 536870913
  upload_timeout_s: 31.0
  max_sequences: 1025
  max_waiting: 4097
  max_waiting_tokens: 4194305
  max_prompt_logprobs: 4194305
  max_unread_tokens: 4097
  max_grammar_bytes: 524289
  max_schema_depth: 33
  grammar_timeout_s: 6.0
  send_timeout_s: 301.0
device: cpu
dtype: bfloat16
quantization: int8
kv_cache_dtype: fp8
load_format: dummy
hf_overrides:
  rope_theta: 500000.0
  rope_scaling:
    rope_type: yarn
    factor: 4.0
max_model_len: 4096
kv_tokens: 8192
gpu_memory_utilization: 0.8
policy: refill
max_num_seqs: 257
max_num_batched_tokens: 512
stage:
  max_prompt_batches: 2
  gap_target: 3.0
  kernels: reference
  tuning_budget_s: 61.0
  page_growth: reserved
  watermark: 0.05
  swap_space: 0.25
  max_bypass: 9
  max_scan: 33
  kv_layout: shared
  exit_mode: trace
  exit_trace:
  - 2
  - 3
  - 4
  min_loops: 3
  max_loops: 5
  exit_threshold: 0.7
  proposer: lookup
  draft_loops: 2
  ridge_rows: 8.0
enable_prefix_caching: false
loops: 6
speculate: 1
handoff:
  lease_timeout_s: 11.0
  read_timeout_s: 11.0
  max_quarantine: 0.25
api_key:
- a-key
- another-key
admin_key: an-admin-key
