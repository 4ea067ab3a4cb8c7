"""Measure what low-bit weights and 8-bit KV cost in perplexity, through a split cluster.

.venv/bin/python scripts/bench/cpu/engine/perplexity.py [MODEL ...] [-- FLAGS OF pdloop serve]
"""

import argparse
import math
import re
import sys
from pathlib import Path
from pydoc_data.topics import topics
from statistics import fmean

sys.path.append(str(Path(__file__).parents[2]))
from lib import SMOLLM
from lib.launching import LaunchError
from lib.serving import Server, post, serve
from lib.tables import markdown

BASE = "--dtype float32"
LIMITS = {  # of the ratio to the base
    BASE: None,
    "": None,
    "--quantization int8": 1.01,
    "--quantization fp8": 1.03,
    "--kv-cache-dtype int8": 1.01,
    "--kv-cache-dtype fp8": 1.01,
    "--quantization int8 --kv-cache-dtype int8": None,
}
MAX_CHARACTERS_PER_TOKEN = 12  # so that a whole book is not tokenised


def python_prose() -> str:
    """Return the paragraphs of Python's language reference, without its code, lists and repeats."""
    blocks = (block for name in sorted(topics) for block in topics[name].split("\n\n"))
    prose = (block for block in blocks if re.fullmatch(r"[A-Z].*(\n\w.*){2,}\.", block))
    return "\n\n".join(dict.fromkeys(" ".join(block.split()) for block in prose))


def cut_windows(server: Server, text: str, tokens: int, window: int) -> list[list[int]]:
    """Cut the text's first tokens into windows, each led by the model's BOS if it has one."""
    start = post(server, "/tokenize", prompt="")
    text = text[: tokens * MAX_CHARACTERS_PER_TOKEN]
    ids = post(server, "/tokenize", prompt=text, add_special_tokens=False)["tokens"][:tokens]
    step = max(min(window, start["max_model_len"]) - start["count"], 1)
    windows = (start["tokens"] + ids[at : at + step] for at in range(0, len(ids), step))
    return [each for each in windows if len(each) > 1]


def perplexity(server: Server, windows: list[list[int]]) -> float:
    logprobs = []
    for prompt in windows:
        reply = post(server, "/v1/completions", prompt=prompt, max_tokens=0, echo=True, logprobs=0)
        logprobs += reply["choices"][0]["logprobs"]["token_logprobs"][1:]
    return math.exp(-fmean(logprobs))


def table(found: dict[str, float]) -> str:
    rows = []
    for flags, value in found.items():
        ratio, limit = value / found[BASE], LIMITS[flags]
        judged = [f"at most {limit}", "met" if ratio <= limit else "missed"] if limit else ["", ""]
        if limit and value == found[""]:
            judged[1] = "the flags changed nothing"
        rows.append([f"`{flags}`" if flags else "none", f"{value:.3f}", f"{ratio:.4f}", *judged])
    return markdown(["flags", "perplexity", "over float32", "limit", "verdict"], rows)


def measure(model: str, text: str, args: argparse.Namespace, more_flags: list[str]) -> str:
    found: dict[str, float] = {}
    for flags in LIMITS:
        with serve(model, *more_flags, *flags.split()) as server:
            if not (windows := cut_windows(server, text, args.tokens, args.window)):
                sys.exit("perplexity: no window has two tokens; check the text and the lengths")
            found[flags] = perplexity(server, windows)
        print(f"{model} {flags or 'with no flags'}: {found[flags]:.3f}", file=sys.stderr)
    scored, longest = sum(len(each) - 1 for each in windows), len(windows[0])
    return f"{model}, {scored:,} tokens scored in windows of {longest:,}:\n\n{table(found)}\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("models", nargs="*", default=[SMOLLM], metavar="MODEL")
    add("--text", type=Path, metavar="FILE", help="prose in UTF-8; by default, Python's reference")
    add("--tokens", type=int, default=8192, metavar="N", help="how much of the text is used")
    add(
        "--window", type=int, default=1024, metavar="N", help="the model's context, if that is less"
    )
    end = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    args = parser.parse_args(sys.argv[1:end])
    if min(args.tokens, args.window) < 2:
        parser.error("--tokens and --window must be at least 2")
    try:
        text = args.text.read_text(encoding="utf-8") if args.text else python_prose()
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {args.text}: {error}")
    for model in args.models:
        try:
            print(measure(model, text, args, sys.argv[end + 1 :]), flush=True)
        except LaunchError as error:
            sys.exit(f"perplexity: the cluster for {model} did not start: {error}")


if __name__ == "__main__":
    main()
