"""The parts of tiny checkpoints, for benchmarks that count and do not time."""

from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<think>", "</think>"]
PIECES = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet())]
HYBRID = {"vocab_size": len(PIECES), "max_position_embeddings": 2**18, "eos_token_id": 0}
HYBRID |= {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "head_dim": 16}
HYBRID |= {"num_attention_heads": 2, "num_key_value_heads": 1, "full_attention_interval": 2}
HYBRID |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
HYBRID |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}


def save_tokenizer(folder: Path, template: str | None = None) -> Tokenizer:
    """Save and return a tokenizer that has one token for each byte."""
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(PIECES)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=SPECIAL[0], chat_template=template
    ).save_pretrained(folder)
    return tokenizer
