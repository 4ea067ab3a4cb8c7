"""Checkpoints for tests: small random ones made on the spot, and the shared reference ones."""

import json

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.support import SHARED

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
VOCAB = len(SPECIAL) + 256
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 8192,
    "bos_token_id": 0,
    "eos_token_id": 0,
}


def shared(name):
    if not (folder := SHARED / "checkpoints" / name).is_dir():
        pytest.skip(f"the reference checkpoint {name} is not beside this clone")
    return folder


def expected_cases(folder):
    return [json.loads(line) for line in (folder / "expected.jsonl").read_text().splitlines()]


def save_tokenizer(folder, template=CHATML, specials=()):
    """One token for each byte, so that any character outside ASCII spans several."""
    pieces = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([*SPECIAL, *specials])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=SPECIAL[0], chat_template=template
    ).save_pretrained(folder)


def randomise(model):
    for name, weight in model.named_parameters():
        weight.data.normal_(1 if "norm" in name else 0, 0.2)
        if name.endswith("A_log"):  # a slow decay, so that a wrong state is not forgotten
            weight.data -= torch.linspace(2, 6, len(weight))
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.normal_(0, 0.2)


def save_dense(folder, model_type="llama", shard="1GB", **overrides):
    """Save a random model whose norms and biases all matter, and return it."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SIZES | overrides)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    randomise(model)
    model.save_pretrained(folder, max_shard_size=shard)
    save_tokenizer(folder)
    return model


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@torch.inference_mode()
def logprobs_after(model, prompt, outputs):
    """transformers' log-probs for each position at which one of `outputs` was chosen."""
    tokens = torch.tensor([[*prompt, *outputs[:-1]]])
    logits = model(tokens).logits[0, len(prompt) - 1 :]
    rope = getattr(model.config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":  # its factors depend on the length of the whole input
        short = model(tokens[:, : rope["original_max_position_embeddings"]]).logits[0]
        logits[: len(short[len(prompt) - 1 :])] = short[len(prompt) - 1 :]
    return logits.float().log_softmax(dim=-1)


def assert_greedy(model, prompt, tokens, logprobs):
    """By induction, tokens that each win given those before are the model's greedy output."""
    best = logprobs_after(model, prompt, tokens).max(dim=-1)
    assert tokens == best.indices.tolist()
    torch.testing.assert_close(torch.tensor(logprobs), best.values, atol=1e-3, rtol=0)
