"""Tools and schemas for tests, and a real checkpoint that is scripted to say given texts."""

import json

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.support.models.checkpoints import SPECIAL

CITY = {"type": "string", "maxLength": 6}
WEATHER = {
    "name": "weather",
    "description": "Tell the weather.",
    "parameters": {
        "type": "object",
        "properties": {"city": CITY, "days": {"type": "integer", "minimum": 1, "maximum": 9}},
        "required": ["city"],
    },
}
CLOCK = {"name": "clock", "description": "Tell the time.", "parameters": {"type": "object"}}
CLOCK["parameters"]["properties"] = {}
TOOLS = [{"type": "function", "function": function} for function in (WEATHER, CLOCK)]
SCHEMA = {
    "type": "object",
    "properties": {
        "name": CITY,
        "tags": {"type": "array", "items": {"enum": ["red", "green"]}, "maxItems": 3},
        "is_big": {"type": "boolean"},
    },
    "required": ["name", "tags", "is_big"],
}


def json_format(schema=SCHEMA):
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


SCRIPTS = {
    "calls": f"Let me see.\n{call('clock')}\n{call('weather', city='</tool_call>', days=2)}",
    "thought": f"<think>\nIt may rain.\n</think>\n\nOne moment.\n{call('weather', city='Oslo')}",
    "prose": f"Write <tool_call> first, as in {call('unknown')}. END more",
}
THINKING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.reasoning_content }}{{ m.content }}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is defined %}<think>\n{% if not enable_thinking %}</think>\n{% endif %}"
    "{% endif %}{% endif %}"
)
_MARKERS = ["<think>", "</think>"]
_BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)


def save_scripted(folder):
    """Save a Llama whose layers do nothing, so that each token alone decides the next.

    Each script is cut into tokens of its own. Return the fields with which a request starts each:
    after any other token all logits are equal, so a bias decides.
    """
    pieces = [*SPECIAL, *_MARKERS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    chains = {name: _cut(script, pieces) for name, script in SCRIPTS.items()}
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = _BYTES, decoders.ByteLevel()
    tokenizer.add_special_tokens([*SPECIAL, *_MARKERS])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=SPECIAL[0], chat_template=THINKING
    ).save_pretrained(folder)

    sizes = {"vocab_size": len(pieces), "hidden_size": 512, "intermediate_size": 16, "head_dim": 16}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 1, "max_position_embeddings": 4096}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(eos_token_id=0, **sizes))
    for name, weight in model.named_parameters():
        weight.data.fill_("norm" in name)
    model.model.embed_tokens.weight.data = torch.eye(len(pieces), 512)
    for chain in chains.values():
        model.lm_head.weight.data[[*chain[1:], 0], chain] = 10
    model.save_pretrained(folder)
    return {name: {"logit_bias": {str(chain[0]): 100}} for name, chain in chains.items()}


def _cut(script, pieces):
    """Add the script to `pieces`, each as short as it can be and still be new. Return their ids."""
    ((text, _),), chain = _BYTES.pre_tokenize_str(script), []
    while text:
        if marker := next((each for each in _MARKERS if text.startswith(each)), None):
            piece = marker
        else:
            piece = next(text[:n] for n in range(2, len(text) + 2) if text[:n] not in pieces)
            run = text.partition("</think>")[0]
            piece = run if len(run) < len(piece) + 6 else piece  # or its rest might not be new
            assert piece not in pieces
            pieces.append(piece)
        chain.append(pieces.index(piece))
        text = text.removeprefix(piece)
    return chain
