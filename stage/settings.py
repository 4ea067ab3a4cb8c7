"""An engine's settings. Field metadata holds the allowed range."""

from dataclasses import dataclass, field
from typing import Any, Literal

# A chunk reads nearly every expert, and at the usual budget each gets too few rows to pay for that.
EXPERTS_TOKEN_BUDGET = 8192
HIGHEST_LORA_RANK = 512

LogprobsMode = Literal["raw_logprobs", "processed_logprobs", "raw_logits", "processed_logits"]


@dataclass(frozen=True)
class StageSettings:
    device: Literal["auto", "cpu", "cuda"] = "auto"
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    quantization: Literal["int8", "fp8"] | None = None  # of the weights, as they are loaded
    kv_cache_dtype: Literal["auto", "int8", "fp8"] = "auto"
    load_format: Literal["auto", "dummy"] = "auto"
    hf_overrides: dict[str, Any] | None = None  # keys that replace those of config.json
    mm_processor_kwargs: dict[str, Any] | None = None  # and those of preprocessor_config.json
    language_model_only: bool = False  # then no tower is loaded, and images are refused
    logprobs_mode: LogprobsMode = "raw_logprobs"  # of sampled tokens
    max_model_len: int | None = field(default=None, metadata={"ge": 2})
    kv_tokens: int | None = field(default=None, metadata={"ge": 16})
    gpu_memory_utilization: float = field(default=0.9, metadata={"gt": 0, "le": 1})
    policy: Literal["refill", "no-refill", "split-prefill", "mixed"] = "mixed"
    max_num_seqs: int = field(default=256, metadata={"ge": 1, "le": 65536})
    max_num_batched_tokens: int | None = field(default=None, metadata={"ge": 1})
    max_prompt_batches: int = field(default=1, metadata={"ge": 1, "le": 1024})
    gap_target: float | None = field(default=None, metadata={"gt": 1})  # times a decode step
    kernels: Literal["tuned", "reference"] = "tuned"
    tuning_budget_s: float | None = field(default=60.0, metadata={"ge": 0})  # None has no limit

    # Admission and preemption.
    enable_prefix_caching: bool = True
    page_growth: Literal["incremental", "reserved"] = "incremental"
    watermark: float = field(default=0.02, metadata={"ge": 0, "lt": 1})  # share of the pool
    swap_space: float | None = field(default=None, metadata={"ge": 0})  # likewise
    max_bypass: int = field(default=8, metadata={"ge": 0})
    max_scan: int = field(default=32, metadata={"ge": 1})
    shortest_first: float = field(default=20, metadata={"ge": 0})  # times a prompt's own seconds
    share_quantum: float = field(default=1, metadata={"gt": 0})  # times a lone stream's step

    # The tiers of the prefix cache. Sizes are in GiB.
    kv_offloading_size: float = field(default=0, metadata={"ge": 0, "le": 2**20})
    kv_disk_path: str | None = field(default=None, metadata={"min_length": 1})
    kv_disk_size: float = field(default=16, metadata={"gt": 0, "le": 2**30})
    always_load: bool = False

    # LoRA adapters.
    enable_lora: bool = False
    max_loras: int = field(default=8, metadata={"ge": 1, "le": 1024})  # slots on each device
    max_lora_rank: int = field(default=16, metadata={"ge": 1, "le": HIGHEST_LORA_RANK})
    lora_experts: bool = True  # whether slots have room for deltas of routed experts

    # Loops and early exit.
    loops: int | None = field(default=None, metadata={"ge": 1, "le": 1024})
    kv_layout: Literal["last_exited", "shared"] = "last_exited"
    exit_mode: Literal["gate", "delayed", "convergence", "random_lookahead", "trace"] = "gate"
    exit_trace: tuple[int, ...] = ()
    min_loops: int = field(default=2, metadata={"ge": 1})
    max_loops: int | None = field(default=None, metadata={"ge": 1})
    exit_threshold: float = field(default=1.0, metadata={"ge": 0, "le": 1})

    # Speculative decoding.
    speculate: int = field(default=0, metadata={"ge": 0, "le": 64})
    proposer: Literal["auto", "loops", "mtp", "lookup"] = "auto"
    draft_loops: int | None = field(default=None, metadata={"ge": 1})
    ridge_rows: float | None = field(default=None, metadata={"ge": 1})

    @property
    def token_budget(self) -> int:
        """The most tokens in a batch. A GPU needs more of them to be busy."""
        return self.max_num_batched_tokens or (2048 if self.device == "cuda" else 256)

    @property
    def swap_share(self) -> float:
        """The swap space as a share of the pool. A GPU recomputes KV faster than it swaps it."""
        default = 0 if self.device == "cuda" else 0.5
        return default if self.swap_space is None else self.swap_space

    def swap_pages(self, pool_pages: int) -> int:
        return int(self.swap_share * pool_pages)

    @property
    def max_rows(self) -> int:
        """The most rows in one pass. Each needs a token of the pool, so a small pool lowers it."""
        return min(self.token_budget, self.kv_tokens or self.token_budget)

    @property
    def state_blocks(self) -> int:
        """The most recurrent states of one sequence: those of a round, and up to two snapshots."""
        return self.speculate + 3

    def drafts_with_loops(self, loops: int) -> bool:
        """Return whether drafts come from the model's first loops."""
        return loops > 1 if self.proposer == "auto" else self.proposer == "loops"
