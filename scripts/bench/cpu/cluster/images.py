"""Time SmolVLM's first token for one picture against transformers, and that of a second turn.

Run it on a quiet machine: .venv/bin/python scripts/bench/cpu/cluster/images.py
"""

import argparse
import base64
import io
import os
import sys
import time
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image

sys.path.append(str(Path(__file__).parents[2]))
from lib.serving import Server, metrics, post, serve
from lib.tables import markdown, spread

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = {"type": "text", "text": "What do you see?"}


def draw(seed: int) -> Image.Image:
    corners = np.random.default_rng(seed).integers(256, size=(9, 16, 3), dtype=np.uint8)
    return Image.fromarray(corners).resize((1280, 720))


def ours(server: Server, image: Image.Image) -> tuple[float, float, float]:
    """Return the seconds to two turns' first tokens, and the frames that the second encodes."""
    image.save(file := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    turns = [{"role": "user", "content": [{"type": "image_url", "image_url": url}, QUESTION]}]
    seconds, encoded = [], []
    for _ in range(2):
        began = time.perf_counter()
        reply = post(server, "/v1/chat/completions", messages=turns, max_tokens=1, temperature=0)
        seconds.append(time.perf_counter() - began)
        turns += reply["choices"][0]["message"], {"role": "user", "content": "Tell me more."}
        time.sleep(0.5)  # for the workers' last reports
        encoded.append(metrics(server)["encoded_frames_total"])
    return *seconds, encoded[1] - encoded[0]


@torch.inference_mode()
def theirs(
    model: torch.nn.Module, processor: transformers.ProcessorMixin, image: Image.Image
) -> float:
    began, turns = time.perf_counter(), [{"role": "user", "content": [{"type": "image"}, QUESTION]}]
    text = processor.apply_chat_template(turns, add_generation_prompt=True)
    model.generate(**processor(text=text, images=[image], return_tensors="pt"), max_new_tokens=1)
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    args, options = parser.parse_known_args()
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    processor = transformers.AutoProcessor.from_pretrained(MODEL)
    model = transformers.AutoModelForImageTextToText.from_pretrained(MODEL, dtype="float32")
    with serve(MODEL, "--dtype", "float32", *options) as server:
        strip = draw(0).resize((1280, 100))  # which warms both up with few tiles
        theirs(model, processor, strip), ours(server, strip)
        images = map(draw, range(1, 1 + args.rounds))
        runs = [(theirs(model, processor, image), *ours(server, image)) for image in images]
    peer, first, second, encoded = np.array(runs).T
    rows = [
        ["transformers' first token, s", spread(peer, 2)],
        ["pdloop's, s", spread(first, 2)],
        ["over transformers'", spread(first / peer, 2)],
        ["the second turn's, s", spread(second, 2)],
        ["over the first turn's", spread(second / first, 3)],
        ["frames that it encodes", spread(encoded, 0)],
    ]
    print(markdown(["figure", "result"], rows))


if __name__ == "__main__":
    main()
