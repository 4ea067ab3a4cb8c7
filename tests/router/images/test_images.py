"""From the images of a body to frames: as transformers cuts them, however they were saved."""

import asyncio
import base64
import struct
import subprocess
import sys
import zlib
from dataclasses import replace
from unittest.mock import patch
from urllib.parse import quote

import numpy as np
import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from pdloop.api.requests import from_chats
from router.counters import Resource, SharedCounters
from router.errors import ApiError
from router.http.body_reader import BodyReader
from router.images import decoding
from router.images.frames import FAMILIES
from router.images.prompt import ImagePrompt
from router.images.store import ImageStore
from router.protocols.prompts import PromptEncoder
from router.settings import RouterSettings
from router.text.prompt_cache import PromptCache
from router.text.tokenizer import TemplateOptions, Tokenizer
from stage.api import Vision, prefix_hashes
from tests.support import ROOT, SHARED
from tests.support.models.checkpoints import VOCAB, save_tokenizer
from tests.support.models.seeing import data_url, encode, picture, saved, user

QWEN = Vision("qwen", VOCAB, token_side=8, resample=3, areas=(256, 3000))
GEMMA = Vision("gemma3", VOCAB, token_side=8, resample=2, frame_side=16)
RAW = {"do_rescale": False, "do_normalize": False}
CLEAN = picture(48, 32)
SIZES = st.tuples(st.integers(4, 150), st.integers(4, 150))


@settings(max_examples=60)
@given(SIZES, st.sampled_from([0, 16, 50, 64]), st.booleans())
def test_idefics_frames_are_transformers(size, edge, splits):
    vision = Vision("idefics3", 0, 8, 1, frame_side=16, longest_edge=edge, splits=splits)
    sizes = {"size": {"longest_edge": edge or 1}, "max_image_size": {"longest_edge": 16}}
    processor = transformers.Idefics3ImageProcessorPil(
        **sizes, **RAW, do_resize=bool(edge), do_image_splitting=splits
    )
    frames, text = FAMILIES["idefics3"].cut(image := picture(*size), vision)
    theirs = processor([image], return_row_col_info=True)
    assert np.array_equal(np.stack(frames).transpose(0, 3, 1, 2), theirs["pixel_values"][0])
    ((rows,),), ((columns,),) = theirs["rows"], theirs["cols"]
    assert (f"<row_{rows}_col_{columns}>{{0}}\n\n" in text) == bool(rows)


@settings(max_examples=60)
@given(SIZES, st.sampled_from([(256, 3000), (1000, 1000), (1, 64)]))
def test_qwen_frames_have_transformers_size(size, areas):
    processor = transformers.Qwen2VLImageProcessorPil(
        size={"shortest_edge": areas[0], "longest_edge": areas[1]}, patch_size=4
    )
    (frame,), _ = FAMILIES["qwen"].cut(image := picture(*size), replace(QWEN, areas=areas))
    assert [1, frame.height // 4, frame.width // 4] == processor([image])["image_grid_thw"][
        0
    ].tolist()


def read(file):
    return np.asarray(decoding.to_rgb(decoding.open_image(file, 10**6))).astype(int)


def rotated(kind):
    (exif := Image.Exif())[0x0112] = 6
    return saved(CLEAN.transpose(Image.Transpose.ROTATE_90), kind, exif=exif, quality=95)


def with_hole(mode):
    """Its left edge is transparent black, and the clean picture is white there."""
    holed, clean = CLEAN.convert("RGBA"), CLEAN.copy()
    holed.paste((0, 0, 0, 0), (0, 0, 8, 32))
    clean.paste("white", (0, 0, 8, 32))
    return saved(holed.quantize() if mode == "P" else holed), clean


GREY = CLEAN.convert("L")


@pytest.mark.parametrize(
    ("file", "clean", "mean_error"),
    [
        (rotated("JPEG"), CLEAN, 4),
        (rotated("PNG"), CLEAN, 0),
        (saved(CLEAN, "JPEG", exif=b"Exif\0\0broken", quality=95), CLEAN, 4),
        (saved(CLEAN, "JPEG", progressive=True, quality=95), CLEAN, 4),
        (saved(CLEAN.convert("CMYK"), "JPEG", quality=95), CLEAN, 2),
        (*with_hole("RGBA"), 0),
        (*with_hole("P"), 8),
        (saved(CLEAN.quantize()), CLEAN, 6),
        (saved(GREY), GREY, 0),
        (saved(GREY.convert("LA")), GREY, 0),
        (saved(Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257)), GREY, 0.5),
        (saved(Image.new("I;16", (8, 8), 30000), transparency=30000), Image.new("1", (8, 8), 1), 0),
        (saved(CLEAN, "WEBP", lossless=True), CLEAN, 0),
        (saved(CLEAN, "BMP"), CLEAN, 0),
        (saved(CLEAN, "GIF", save_all=True, append_images=[picture(48, 32, seed=5)]), CLEAN, 6),
    ],
    ids=lambda each: "",
)
def test_a_picture_as_people_save_it_is_the_clean_one(file, clean, mean_error):
    assert np.abs(read(file) - np.asarray(clean.convert("RGB"))).mean() <= mean_error


def test_base64_is_read_however_it_is_written():
    text = base64.b64encode(file := saved(CLEAN) + b"\xff\xfe").decode()
    forms = text, text.rstrip("="), base64.encodebytes(file).decode(), data_url(file)
    forms += base64.urlsafe_b64encode(file).decode(), quote(text, safe="")
    assert {decoding.from_base64(each) for each in forms} == {file}


def claiming(width, height):
    """A PNG of a few bytes whose header has this size."""
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    file = saved(CLEAN)
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    specials = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<start_of_image>"]
    save_tokenizer(folder := tmp_path_factory.mktemp("tokenizer"), specials=specials)
    return folder


def encoder_for(folder, store=None, template=None, max_len=9999, cache=None, **settings):
    tokenizer = Tokenizer.load(folder, optional=False, options=TemplateOptions(template))
    images = ImagePrompt(store or ImageStore(QWEN, RouterSettings(**settings)), tokenizer)
    return PromptEncoder(tokenizer, 999, max_len, cache or PromptCache(0), images)


@pytest.mark.parametrize(
    ("url", "problem"),
    [
        ("data:image/png;base64,", "is empty"),
        ("data:image/png;base64,é", "is not valid base64"),
        (data_url(b"<svg/>"), "is no whole file of PNG"),
        (data_url(saved(CLEAN, "TIFF")), "is no whole file of PNG"),
        (data_url(saved(CLEAN)[:-200]), "is cut short"),
        (data_url(saved(CLEAN, "JPEG")[:-60]), "is cut short"),
        (data_url(claiming(10**5, 10**5)), "has more than the limit of 67108864 pixels"),
        (data_url(claiming(10**4, 10**4)), "has more than the limit"),
        (data_url(claiming(9000, 9000)), "has more than the limit"),
        (data_url(claiming(2 * 10**7, 1)), "has a side of more than 65535 pixels"),
        (data_url(picture(603, 3)), "has one side over 200 times"),
        ("file:///picture.png", "has a URL that is neither HTTP nor"),
        ("http://127.0.0.1:9/a.png", "has a URL of a host that --allowed-media-domains does not"),
    ],
    ids=lambda each: each[:16],
)
def test_a_bad_image_is_refused_by_its_place(folder, url, problem):
    turn = user("Look:", CLEAN)
    turn["content"].append({"type": "image_url", "image_url": url})
    with pytest.raises(ApiError, match=f"^messages.1: image 2 {problem}") as refusal:
        encode(encoder_for(folder), [user(CLEAN), turn])
    assert (refusal.value.status, refusal.value.param) == (400, "messages")


CAPPED = """
import resource, sys
from router.images import decoding
resource.setrlimit(resource.RLIMIT_DATA, (2**27, 2**27))
try:
    decoding.to_rgb(decoding.open_image(sys.stdin.buffer.read(), 2**26))
except ValueError as error:
    print(error)
"""


@pytest.mark.parametrize(
    "file",
    [
        claiming(2**31 - 1, 2**31 - 1),
        saved(CLEAN, "GIF")[:6] + b"\xff" * 4 + saved(CLEAN, "GIF")[10:],
    ],
    ids=["PNG", "GIF"],
)
def test_a_file_that_claims_billions_of_pixels_is_refused_in_little_memory(file):
    command = [sys.executable, "-c", CAPPED]
    assert b"more than the limit" in subprocess.check_output(command, input=file, cwd=ROOT)


def test_too_many_images_tokens_or_pixels_are_refused_before_all_are_decoded(folder):
    turn = user(*(picture(48, 32, seed) for seed in range(40)))
    for limits, problem, decoded in [
        ({"max_images": 39}, "image 40 is over the limit of 39 images", 0),
        ({"max_len": 50}, "maximum context length is 50", 3),
        ({"max_image_pixels": 48 * 32}, "image 33 gives the request too many pixels", 33),
    ]:
        spy = patch.object(decoding, "to_rgb", wraps=decoding.to_rgb)
        with spy as calls, pytest.raises(ApiError, match=problem):
            encode(encoder_for(folder, **limits), [turn])
        assert calls.call_count == decoded


@pytest.mark.parametrize("cache_bytes", [0, 2**20])
def test_an_image_is_decoded_once_unless_a_worker_wants_pixels_that_are_gone(folder, cache_bytes):
    store = ImageStore(QWEN, RouterSettings(image_cache_bytes=cache_bytes))
    with patch.object(decoding, "to_rgb", wraps=decoding.to_rgb) as calls:
        for text in ("One", "Two"):
            _, media = encode(encoder_for(folder, store), [user(CLEAN, text, CLEAN)])
        assert calls.call_count == 1
        assert asyncio.run(media.pixels[1]()) == CLEAN.tobytes()
        assert calls.call_count == (1 if cache_bytes else 2)


def test_pages_are_named_by_pixels_and_salt_and_not_by_files(folder):
    cache = PromptCache(2**20)

    def hashes(image, salt=b""):
        turns = [user("a" * 300, image, "b" * 300)]
        prompt, media = encode(encoder_for(folder, cache=cache), turns, salt)
        ours = cache.page_hashes(prompt, b"root", media.frames)
        assert ours == prefix_hashes(prompt.tokens, b"root", media.frames)
        return ours

    first, page = hashes(CLEAN), 307 // 16
    assert hashes(saved(CLEAN, "BMP")) == first
    for others in (hashes(picture(48, 32, seed=1)), hashes(CLEAN, b"salt")):
        assert others[:page] == first[:page] and set(others[page:]).isdisjoint(first)


def test_a_placeholder_that_a_user_writes_is_not_taken_for_an_image(folder):
    written = "<|image_pad|>" * 3
    prompt, media = encode(encoder_for(folder), [user(written, CLEAN, written)])
    (frame,) = media.frames
    assert prompt.tokens[frame.start - 1 : frame.stop + 1] == (VOCAB + 1, *[VOCAB] * 24, VOCAB + 2)
    assert prompt.tokens.count(VOCAB) == 30


CALL = {"id": "a", "type": "function", "function": {"name": "look", "arguments": {}}}
ONLY_PARTS = "{% for m in messages %}{{ m.role }}:{% for p in m.content %}{{ p.text }}"
ONLY_PARTS += "{% endfor %}{% endfor %}"


@pytest.mark.parametrize(("name", "vision"), [("qwen3_5", QWEN), ("gemma3", GEMMA)])
def test_a_published_template_gives_the_text_that_it_gives_for_parts(folder, name, vision):
    if not (path := SHARED / "templates" / f"{name}.jinja").is_file():
        pytest.skip("the published templates are not beside this clone")
    encoder = encoder_for(folder, ImageStore(vision, RouterSettings()), path.read_text())
    turns = [
        user(" Is ", CLEAN, CLEAN, " one? "),
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
    ]
    turns.append(user("It shows", CLEAN) | {"role": "tool", "tool_call_id": "a"})
    for count, images in [(1, 2), (3, 3)]:
        prompt, media = encode(encoder, turns[:count])
        assert len(media.frames) == images
        encoder = replace(encoder, images=ImagePrompt(encoder.images._store, encoder.tokenizer))
        if name == "qwen3_5" or count == 1:  # Gemma's has no calls, so that chat is mended
            parts = [
                turn | {"content": as_templates_take(turn["content"])} for turn in turns[:count]
            ]
            _, text = FAMILIES[vision.family].cut(CLEAN, vision)
            frame = text.format("<|image_pad|>" * media.frames[0].length)
            theirs = encoder.tokenizer.template.render(parts).replace(
                FAMILIES[vision.family].markup, frame
            )
            assert encoder.tokenizer.decode_with_special(prompt.tokens) == theirs


def as_templates_take(content):
    return content and [{"type": "image"} if "image_url" in part else part for part in content]


def test_a_template_that_reads_only_lists_of_parts_gets_them(folder):
    encoder = encoder_for(folder, template=ONLY_PARTS)
    prompt, _ = encode(encoder, [{"role": "user", "content": "Hello"}])
    assert encoder.tokenizer.decode(prompt.tokens) == "user:Hello"


@pytest.mark.parametrize("mode", ["RGB", "RGBX", "CMYK", "YCbCr", "HSV"])
def test_the_python_api_takes_an_image_in_any_of_pillows_modes(mode):
    turn = {"role": "user", "content": [{"type": "image", "image": CLEAN.convert(mode)}]}
    (sent,) = from_chats([turn], None, {})
    url = sent.body["messages"][0]["content"][0]["image_url"]["url"]
    assert np.abs(read(decoding.from_base64(url)) - np.asarray(CLEAN)).mean() < 2


def test_bytes_that_are_fetched_in_small_pieces_count_towards_the_limit_on_uploads():
    counters = SharedCounters.create()
    reader = BodyReader(RouterSettings(max_upload_bytes=2**20, max_body_bytes=2**20), counters)
    with pytest.raises(ApiError, match="over the limit"), reader.growing("") as hold:
        for _ in range(17):
            hold(2**16)
    assert counters.total(Resource.UPLOAD_BYTES) == 0
