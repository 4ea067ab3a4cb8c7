"""Train a tiny hybrid model with an MTP layer, and count the drafts that clusters keep.

It learns the bytes of this project's manual: .venv/bin/python scripts/bench/cpu/cluster/mtp.py
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn import functional

sys.path.append(str(Path(__file__).parents[2]))
from lib import tiny
from lib.serving import Server, metrics, post, serve
from lib.tables import markdown

BATCH, LENGTH, PROMPTS, PROMPT_LEN, OUTPUTS = 16, 64, 24, 49, 32
MADE, KEPT = (f"spec_decode_num_{kind}_tokens_total" for kind in ("draft", "accepted"))
ROLES = {"whole": ("--both", 1), "split": ("--prefill", 1, "--decode", 1)}


class DraftLayer(nn.Module):
    """Qwen3.5's MTP layer, which is a model of one layer behind a projection."""

    def __init__(self) -> None:
        super().__init__()
        sizes = tiny.HYBRID | {"num_hidden_layers": 1, "full_attention_interval": 1}
        config = transformers.AutoConfig.for_model("qwen3_5_text", **sizes)
        self.model, hidden = transformers.AutoModel.from_config(config), config.hidden_size
        norm = type(self.model.norm)
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden = norm(hidden), norm(hidden)
        self.fc = nn.Linear(2 * hidden, hidden, bias=False)

    def forward(self, embedded: Tensor, hidden: Tensor) -> Tensor:
        joined = [self.pre_fc_norm_embedding(embedded), self.pre_fc_norm_hidden(hidden)]
        inputs = self.fc(torch.cat(joined, dim=2))
        return self.model(inputs_embeds=inputs, use_cache=False).last_hidden_state


def train(folder: Path, text: Tensor, steps: int) -> None:
    config = transformers.AutoConfig.for_model("qwen3_5_text", **tiny.HYBRID)
    model, draft = transformers.AutoModelForCausalLM.from_config(config), DraftLayer()
    optimizer = torch.optim.AdamW([*model.parameters(), *draft.parameters()])
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=steps)
    for _ in range(steps):
        tokens = text.unfold(0, LENGTH + 1, 1)[torch.randint(len(text) - LENGTH, [BATCH])]
        hidden = model.model(tokens[:, :-1], use_cache=False).last_hidden_state
        guessed = draft(model.model.embed_tokens(tokens[:, 1:-1]), hidden[:, :-1])
        losses = [
            functional.cross_entropy(model.lm_head(states).mT, tokens[:, ahead:])
            for ahead, states in enumerate((hidden, guessed), start=1)
        ]
        optimizer.zero_grad()
        sum(losses).backward()
        optimizer.step()
        schedule.step()
    print(f"loss of the model {losses[0]:.2f}, and of its MTP layer {losses[1]:.2f}\n")
    model.save_pretrained(folder)
    weights = load_file(path := folder / "model.safetensors")
    own = draft.state_dict().items()
    weights |= {f"mtp.{n.removeprefix('model.')}": w for n, w in own if "embed_tokens" not in n}
    save_file(weights, path, {"format": "pt"})


def replies(server: Server, prompts: list[list[int]]) -> tuple[list[list[int]], int]:
    """Return each prompt's tokens, of which every second reply is sampled, and the cached ones."""
    body = {"max_tokens": OUTPUTS, "ignore_eos": True, "return_token_ids": True}
    answers = [
        post(server, "/v1/completions", prompt=prompt, temperature=n % 2, seed=n, **body)
        for n, prompt in enumerate(prompts)
    ]
    cached = sum(each["usage"]["prompt_tokens_details"]["cached_tokens"] for each in answers)
    return [each["choices"][0]["token_ids"] for each in answers], cached


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400)
    args, rows = parser.parse_args(), []
    torch.manual_seed(0)
    manual = "".join(map(Path.read_text, sorted((Path(__file__).parents[4] / "docs").glob("*.md"))))
    with tempfile.TemporaryDirectory() as name:
        text = torch.tensor(tiny.save_tokenizer(folder := Path(name)).encode(manual).ids)
        train(folder, text, args.steps)
        prompts = [part[:PROMPT_LEN].tolist() for part in text.chunk(PROMPTS)]
        options = folder, "--dtype", "float32", "--kv-tokens", 2**15
        with serve(*options, *ROLES["whole"]) as server:
            expected, _ = replies(server, prompts)
        # So that every token drafts, however little that gains on so small a model.
        drafting = "--speculate", 1, "--set", "stage.ridge_rows=1000"
        for role, workers in ROLES.items():
            with serve(*options, *workers, *drafting) as server:
                for cache in ("cold", "cached"):
                    before, (tokens, cached) = metrics(server), replies(server, prompts)
                    time.sleep(1)  # for the workers' last reports
                    counts = metrics(server) - before
                    made, kept = counts[MADE], counts[KEPT]
                    figures = cached, f"{made:.0f}", f"{kept / made:.1%}", tokens == expected
                    rows.append([role, cache, *map(str, figures)])
    header = ["workers", "cache", "cached tokens", "drafts", "kept", "same tokens as without"]
    print(markdown(header, rows))


if __name__ == "__main__":
    main()
