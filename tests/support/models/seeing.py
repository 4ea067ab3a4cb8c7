"""Small random checkpoints that can see, pictures for them, and transformers' view of both."""

import asyncio
import base64
import io
import json
from itertools import product

import numpy as np
import torch
import transformers
from PIL import Image

from router.images.prompt import ImagePrompt, UnreadImagesError
from router.images.store import ImageStore
from router.protocols.chat.body import ChatBody
from router.protocols.prompts import PromptEncoder
from router.settings import RouterSettings
from router.text.tokenizer import Tokenizer
from stage.api import Request, SamplingParams
from tests.support.engines import local
from tests.support.models.checkpoints import SIZES, VOCAB, randomise, save_tokenizer
from tests.support.models.families import FAMILIES

_TILES = [f"<row_{row}_col_{column}>" for row, column in product((1, 2, 3), repeat=2)]
_SIGLIP = {"hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 2, "patch_size": 4}
_SIGLIP |= {"num_attention_heads": 2, "image_size": 40}
_QWEN = {"hidden_size": 24, "intermediate_size": 40, "depth": 2, "num_heads": 2, "patch_size": 4}
_QWEN |= {"num_position_embeddings": 25, "out_hidden_size": 64, "deepstack_visual_indexes": [0, 1]}
_AXES = {"rope_parameters": {"rope_theta": 50.0, "mrope_section": [4, 2, 1]}}
_COLOURS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.4]}

# Of each kind of tower: its config, its processor and that one's settings, and its special tokens.
_IDEFICS = (
    {"vision_config": _SIGLIP, "scale_factor": 2, "image_token_id": VOCAB},
    "Idefics3ImageProcessorPil",
    {"size": {"longest_edge": 80}, "max_image_size": {"longest_edge": 40}},
    ["<image>", "<fake_token_around_image>", "<global-img>", *_TILES],
)
_GEMMA = (
    {"vision_config": _SIGLIP, "mm_tokens_per_image": 25, "image_token_index": VOCAB},
    "Gemma3ImageProcessorPil",
    {"size": {"height": 40, "width": 40}},
    ["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
)
_QWEN_VL = (
    {"vision_config": _QWEN, "image_token_id": VOCAB},
    "Qwen2VLImageProcessorPil",
    {"size": {"shortest_edge": 256, "longest_edge": 3000}, "patch_size": 4},
    ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>"],
)
SEEING = {
    "idefics3": (_IDEFICS, {}),
    "gemma3": (_GEMMA, {}),
    "qwen3_vl": (_QWEN_VL, _AXES),
    "qwen3_vl_moe": (_QWEN_VL, _AXES),
    "qwen3_5_moe": (
        _QWEN_VL,
        {"rope_parameters": {"rope_theta": 50.0, "partial_rotary_factor": 0.75}},
    ),
}


def picture(width, height, seed=0):
    """Smooth colours, which survive a lossy format."""
    corners = np.random.default_rng(seed).integers(256, size=(3, 4, 3), dtype=np.uint8)
    return Image.fromarray(corners).resize((width, height), Image.Resampling.BICUBIC)


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_url(image):
    file = image if isinstance(image, bytes) else saved(image)
    return f"data:image/png;base64,{base64.b64encode(file).decode()}"


def user(*content):
    """A turn of texts and pictures, in the chat API's form."""
    parts = [
        {"type": "text", "text": each}
        if isinstance(each, str)
        else {"type": "image_url", "image_url": {"url": data_url(each)}}
        for each in content
    ]
    return {"role": "user", "content": parts}


def encode(encoder, messages, salt=b""):
    """Return a chat's tokens and media, as a router makes them."""
    chat = ChatBody.parse(json.dumps({"messages": messages}).encode()).conversation(can_see=True)
    arguments = encoder.render(chat).text, chat, salt, encoder.max_model_len
    try:
        text = encoder.with_images(*arguments)
    except UnreadImagesError as unread:
        asyncio.run(unread.read(lambda _: None))
        text = encoder.with_images(*arguments)
    prompt = encoder.encode(text, False, salt, "messages")
    return prompt, encoder.media(chat, prompt)


class Seeing:
    def __init__(self, folder, family, **changes):
        (outer, processor, settings, specials), text = SEEING[family]
        torch.manual_seed(0)
        text = SIZES | FAMILIES[family] | text | changes | {"vocab_size": VOCAB + 16}
        fields = json.loads(json.dumps(outer | {"text_config": text}))  # transformers edits them
        config = transformers.AutoConfig.for_model(family, **fields)
        self.model = transformers.AutoModelForImageTextToText.from_config(config).eval()
        randomise(self.model)
        self.model.save_pretrained(folder)
        self.processor = getattr(transformers, processor)(**settings, **_COLOURS)
        self.processor.save_pretrained(folder)
        save_tokenizer(folder, specials=specials)
        self._folder, self._family, self._pixels = folder, family, {}

    def request(self, stage, name, *content, max_tokens=4, **fields):
        """Return the request for a turn. `run` can then give an engine its pixels."""
        tokenizer = Tokenizer.load(self._folder, optional=False)
        images = ImagePrompt(ImageStore(stage.vision, RouterSettings()), tokenizer)
        prompt, media = encode(PromptEncoder(tokenizer, 999, 9999, images=images), [user(*content)])
        for frame, pixels in zip(media.frames, media.pixels, strict=True):
            self._pixels[frame.hash] = asyncio.run(pixels())
        params = SamplingParams(max_tokens, temperature=0, logit_bias=((VOCAB, -100),))
        return Request(name, prompt.tokens, params, media=media.frames, **fields)

    def serve_pixels(self, *engines):
        for encoder in (engine.scheduler.encoder for engine in engines):
            for request, index in encoder.missing:
                encoder.receive(key := request.media[index].hash, self._pixels[key])

    def run(self, engine, requests):
        """Each request's outputs, from an engine or from a pair of them."""
        step, engines = (
            engine.step,
            [getattr(engine, side, engine) for side in ("prefill", "decode")],
        )
        engine.step = lambda: self.serve_pixels(*engines) or step()
        try:
            return local.run(engine, requests)
        finally:
            engine.step = step

    @torch.inference_mode()
    def assert_greedy(self, prompt, images, tokens, logprobs, atol=1e-3):
        ids = torch.tensor([[*prompt, *tokens[:-1]]])
        inputs = self.processor([images], return_tensors="pt")
        inputs.pop("num_crops", None)
        if self._family != "idefics3":
            kinds = "token_type_ids" if self._family == "gemma3" else "mm_token_type_ids"
            inputs[kinds] = (ids == VOCAB).int()
        logits = self.model(input_ids=ids, **inputs).logits[0, len(prompt) - 1 :]
        # transformers would take a generated placeholder for a part of an image.
        best = logits.log_softmax(dim=-1).index_fill(1, torch.tensor(VOCAB), -99).max(dim=-1)
        assert tokens == best.indices.tolist()
        torch.testing.assert_close(torch.tensor(logprobs), best.values, atol=atol, rtol=0)

    def assert_right(self, request, images, outputs):
        tokens = [each.token for each in outputs]
        ids, logprobs = [each.id for each in tokens], [each.logprob for each in tokens]
        self.assert_greedy(request.prompt, images, ids, logprobs)
