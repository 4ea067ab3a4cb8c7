"""A real checkpoint that plays the model's part in a conversation with an agent.

Its layers do nothing, so each token alone decides the next. Its chat template looks for phrases in
the conversation, and ends the prompt with the token that starts the matching reply. So it answers
requests as the agents send them, and goes on only if the right text has reached it.
"""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from tests.support import ROOT

_END = "<|im_end|>"
_WIDTH, _INNER_WIDTH = 128, 16
_CONFIG = {
    "model_type": "llama",
    "hidden_size": _WIDTH,
    "intermediate_size": _INNER_WIDTH,
    "head_dim": _INNER_WIDTH,
    "num_attention_heads": 1,
    "num_hidden_layers": 1,
}
_TEMPLATE = """
{%- set chat = namespace(texts=[], cue="") %}
{%- if tools %}<|im_start|>tools{{ tools | tojson }}<|im_end|>{% endif %}
{%- for turn in messages %}
    {%- set chat.texts = chat.texts + [turn.content] -%}
    <|im_start|>{{ turn.role + "\\n" }}
    {%- if turn.reasoning_content %}<think>{{ turn.reasoning_content }}</think>{% endif %}
    {{- turn.content }}
    {%- for call in turn.tool_calls or [] %}
        {{- "<tool_call>\\n" + call.function | tojson + "\\n</tool_call>" }}
    {%- endfor -%}
    <|im_end|>
{%- endfor %}
{%- if add_generation_prompt %}
    {%- set text = chat.texts | join("\\n") %}
    {%- for cue, phrases, needs_tools in RULES if tools or not needs_tools %}
        {%- if not phrases | reject("in", text) | list %}{% set chat.cue = cue %}{% endif %}
    {%- endfor -%}
    <|im_start|>assistant{{ "\\n" + chat.cue }}
{%- endif %}
"""


@dataclass(frozen=True)
class Rule:
    """The model gives the reply of the last rule whose phrases are all in the conversation."""

    phrases: tuple[str, ...]
    reply: str
    needs_tools: bool = False


def save_checkpoint(folder: Path, rules: list[Rule], context: int) -> None:
    cues = [f"<|reply_{number}|>" for number in range(len(rules))]
    vocabulary, merges = _train_vocabulary()
    chains = [_cut(rule.reply, vocabulary) for rule in rules]
    tokenizer = _tokenizer(models.BPE(vocabulary, merges))
    tokenizer.add_special_tokens([_END, "<|im_start|>", *cues])
    table = [(cue, rule.phrases, rule.needs_tools) for cue, rule in zip(cues, rules, strict=True)]
    chains = [[tokenizer.token_to_id(cue), *chain] for cue, chain in zip(cues, chains, strict=True)]
    size, end = tokenizer.get_vocab_size(), tokenizer.token_to_id(_END)
    config = _CONFIG | {"vocab_size": size, "eos_token_id": end, "max_position_embeddings": context}

    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": _END}))
    (folder / "chat_template.jinja").write_text(_TEMPLATE.replace("RULES", json.dumps(table)))
    (folder / "config.json").write_text(json.dumps(config))
    save_file(_idle_layer() | _embedding_and_head(chains, size, end), folder / "model.safetensors")


def _tokenizer(model: models.BPE) -> Tokenizer:
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _train_vocabulary() -> tuple[dict[str, int], list[tuple[str, str]]]:
    """Learn English from the manual, since agents guess the tokens of a text from its length."""
    tokenizer, alphabet = _tokenizer(models.BPE()), pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=8000, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train([str(page) for page in sorted(ROOT.glob("docs/*.md"))], trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return model["vocab"], list(map(tuple, model["merges"]))


def _cut(reply: str, vocabulary: dict[str, int]) -> list[int]:
    """Add the reply to the vocabulary, in short tokens of its own, and return their ids."""
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    ((rest, _),), chain = as_bytes.pre_tokenize_str(reply), []
    while rest:
        cuts = (n for n in range(4, len(rest)) if not {rest[:n], rest[n:]} & vocabulary.keys())
        piece = rest[: next(cuts, None)]
        assert piece not in vocabulary, f"two rules have the reply {reply!r}"
        chain.append(vocabulary.setdefault(piece, len(vocabulary)))
        rest = rest.removeprefix(piece)
    return chain


def _idle_layer() -> dict[str, np.ndarray]:
    narrowing = "self_attn.q_proj self_attn.k_proj self_attn.v_proj mlp.gate_proj mlp.up_proj"
    shapes = dict.fromkeys(narrowing.split(), (_INNER_WIDTH, _WIDTH))
    shapes |= dict.fromkeys(["self_attn.o_proj", "mlp.down_proj"], (_WIDTH, _INNER_WIDTH))
    shapes |= dict.fromkeys(["input_layernorm", "post_attention_layernorm"], (_WIDTH,))
    return {f"model.layers.0.{name}.weight": np.zeros(shapes[name], np.float32) for name in shapes}


def _embedding_and_head(chains: list[list[int]], size: int, end: int) -> dict[str, np.ndarray]:
    """Give each token of a chain a random code, which only the next token's row of the head has.

    All other tokens share the code that leads to the end of the turn.
    """
    codes = np.random.default_rng(0).choice(np.float32([-1, 1]), (size, _WIDTH))
    embedding, head = np.zeros_like(codes), np.zeros_like(codes)
    embedding[:] = head[end] = codes[end]
    for chain in chains:
        embedding[chain[:-1]] = head[chain[1:]] = codes[chain[:-1]]
    return {
        "model.embed_tokens.weight": embedding,
        "model.norm.weight": np.ones(_WIDTH, np.float32),
        "lm_head.weight": head,
    }
