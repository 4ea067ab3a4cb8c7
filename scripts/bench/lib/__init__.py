"""What the benchmarks share. Each script adds `scripts/bench` to its path to import this."""

from pathlib import Path

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
OURO_SHAPE = Path(__file__).with_name("ouro-1.4b-shape")
LLAMA_SHAPE = Path(__file__).with_name("llama-8b-shape")
LLAMA_70B_SHAPE = Path(__file__).with_name("llama-70b-shape")
EXPERTS_SHAPE = Path(__file__).with_name("qwen3-30b-a3b-shape")
DEEPSEEK_SHAPE = Path(__file__).with_name("deepseek-v3-shape")
GPT_OSS_SHAPE = Path(__file__).with_name("gpt-oss-120b-shape")
SMALL_HYBRID_SHAPE = Path(__file__).with_name("qwen3.5-0.8b-shape")
HYBRID_SHAPE = Path(__file__).with_name("qwen3.5-35b-a3b-shape")
