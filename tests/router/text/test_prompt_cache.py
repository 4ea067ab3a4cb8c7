"""Cached pieces give the ids and page hashes of a cold prompt, whatever the tokenizer."""

import random
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import pytest
import tokenizers
import transformers
from tokenizers import AddedToken, Regex, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre

from router.text import borders, prompt_cache
from router.text.prompt_cache import PromptCache, salt_of
from router.text.tokenizer import Tokenizer
from stage.api import Namespace, prefix_hashes

SALT, LIMIT = salt_of("", None), 10**6
NAMES = [
    "<s>",
    "</s>",
    "<|a|>",
    "<|a|>b",
    "[I]",
    "[/I]",
    "<t>",
    "x<t",
    "|><",
    "<n0>",
    "\n\n",
    "a b",
]
FLAGS = "lstrip", "rstrip", "single_word", "normalized"
WORDS = [
    *["a", "b", "ab", "x", "the", "It", "'s", "12", "3456", "_", ".", "é", "e\u0301", "\u0301"],
    *[
        "ﬁ",
        "鑫",
        "😀",
        "▁",
        " ",
        " ",
        " ",
        " ",
        "  ",
        "\n",
        "\r\n",
        "\t",
        "<",
        ">",
        "<|",
        "|>",
        "<S>",
    ],
]


def words(regex):
    split = pre.Split(Regex(regex), "isolated")
    return pre.Sequence([split, pre.ByteLevel(add_prefix_space=False, use_regex=False)])


GPT2 = pre.ByteLevel(add_prefix_space=False)
SPACES = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
KINDS = {  # a normalizer and a pre-tokenizer
    "gpt2": (None, GPT2),
    "smollm": (None, pre.Sequence([pre.Digits(individual_digits=True), GPT2])),
    "llama3": (None, words(borders._WORD_SPLITS[0])),
    "qwen": (normalizers.NFC(), words(borders._WORD_SPLITS[1])),
    "two words at once": (None, words(r"\w+ \w+|.")),
    "no split": (None, pre.ByteLevel(add_prefix_space=False, use_regex=False)),
    "prefix space": (None, pre.ByteLevel(add_prefix_space=True)),
    "stripped": (normalizers.Sequence([normalizers.Strip(), normalizers.NFKC()]), GPT2),
    "llama2": (normalizers.Sequence(SPACES), None),
    "first": (None, pre.Metaspace(prepend_scheme="first", split=False)),
    "always": (normalizers.NFKC(), pre.Metaspace(prepend_scheme="always")),
    "bert": (normalizers.BertNormalizer(), pre.BertPreTokenizer()),
}


def text_of(rng, length):
    return "".join(rng.choice(NAMES if rng.random() < 0.2 else WORDS) for _ in range(length))


def make_tokenizer(kind, rng, oddness=0.0, names=NAMES[:3], wrapping="$A", always="", **options):
    """Train a small tokenizer. Each flag of each added token is set with a chance of `oddness`."""
    backend = tokenizers.Tokenizer(models.BPE(unk_token="?"))
    backend.normalizer, backend.pre_tokenizer = KINDS[kind]
    trainer = trainers.BpeTrainer(vocab_size=300, special_tokens=["?"], show_progress=False)
    backend.train_from_iterator([text_of(rng, 20) for _ in range(60)], trainer)
    for name in names:
        flags = {flag: flag == always or rng.random() < oddness for flag in FLAGS}
        flags["normalized"] &= not name.isspace()  # tokenizers crashes if it is stripped to nothing
        backend.add_tokens([AddedToken(name, special=rng.random() < 0.7, **flags)])
    backend.post_processor = processors.TemplateProcessing(
        wrapping, special_tokens=[("B", 1), ("E", 2)]
    )
    return Tokenizer(transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **options))


@pytest.fixture
def short_pieces(monkeypatch):
    monkeypatch.setattr(borders, "_MIN_PIECE", 1)
    monkeypatch.setattr(borders, "_LONG_PIECE", 8)
    monkeypatch.setattr(prompt_cache, "_IDS_IN_PIECE", 24)


@pytest.fixture
def tokenizer():
    return make_tokenizer("gpt2", random.Random(0))


@pytest.fixture
def work(monkeypatch, tokenizer):
    """The characters that were tokenized and the tokens that were hashed, since the last look."""
    texts, hashed, encode = [], [], tokenizer.encode_each
    monkeypatch.setattr(tokenizer, "encode_each", lambda new: texts.extend(new) or encode(new))
    monkeypatch.setattr(
        prompt_cache,
        "prefix_hashes",
        lambda ids, *rest: hashed.extend(ids) or prefix_hashes(ids, *rest),
    )

    def look():
        counts = len("".join(texts)), len(hashed)
        del texts[:], hashed[:]
        return counts

    return look


def send(cache, tokenizer, given, salt=SALT, add_special_tokens=False, **namespace):
    """Pass a text or ids through the cache, hold the result to a cold one, and return it."""
    if isinstance(given, str):
        cold = tokenizer.encode(given, add_special_tokens=add_special_tokens)
        prompt = cache.encode(tokenizer, given, salt, LIMIT, add_special_tokens)
    else:
        cold, prompt = given, cache.from_ids(given, salt)
    assert list(prompt.tokens) == cold, given
    assert {*prompt.extremes} >= {*sorted(cold)[:1], *sorted(cold)[-1:]}
    root = Namespace(salt, **namespace).root
    assert cache.page_hashes(prompt, root) == prefix_hashes(cold, root)
    return prompt


@pytest.mark.parametrize("kind", KINDS)
def test_a_growing_or_edited_text_has_the_ids_and_hashes_of_a_cold_one(kind, short_pieces):
    most_pieces = 0
    for seed in range(12):
        rng = random.Random(f"{kind} {seed}")
        tokenizer = make_tokenizer(
            kind,
            rng,
            oddness=[0, 0.1, 0.3][seed % 3],
            names=rng.sample(NAMES, rng.randint(2, len(NAMES))),
            wrapping=rng.choice(["$A", "B $A", "B $A E", "$A E E", "$A B $A"]),
            split_special_tokens=seed == 9,
        )
        cache, text = PromptCache(rng.choice([0, 2**15, 2**24, 2**24])), ""
        for _ in range(12):
            at = rng.choice([len(text), len(text), rng.randint(0, len(text))])
            text = text[:at] + text_of(rng, rng.randrange(60)) + text[at + rng.randrange(9) :]
            prompt = send(cache, tokenizer, text, SALT, rng.random() < 0.5, epoch=rng.randrange(2))
            most_pieces = max(most_pieces, len(tokenizer.borders.cut(text)))
            send(cache, tokenizer, list(prompt.tokens))
    assert most_pieces > 10
    for flag in "", *FLAGS:  # alone, so that no other oddity hides it
        tokenizer = make_tokenizer(kind, rng, names=["<s>", "[I]", "the"], always=flag)
        send(PromptCache(0), tokenizer, text_of(rng, 2000))


@pytest.mark.parametrize("separator", ["<|a|>", ""])
def test_a_later_turn_tokenizes_and_hashes_little_more_than_what_is_new(tokenizer, work, separator):
    cache, turns = PromptCache(2**26), [f"{separator}the {n} " * 150 for n in range(100, 160)]
    before = send(cache, tokenizer, "".join(turns[:-1]))
    assert work()[0] == len("".join(turns[:-1]))
    after = send(cache, tokenizer, "".join(turns))
    assert max(work()) < len(turns[-1]) + 2100
    send(cache, tokenizer, list(before.tokens))
    work()
    send(cache, tokenizer, list(after.tokens))
    assert work()[1] <= len(after.tokens) - len(before.tokens) + 1024 < len(before.tokens) / 10


def test_tenants_and_salts_share_no_work(tokenizer, work):
    cache, text, done = PromptCache(2**26), text_of(random.Random(1), 2000), set()
    for tenant, salt in product(["", "a", "b"], [None, "a", "b"]):
        send(cache, tokenizer, text, salt_of(tenant, salt))
        done.add(work())
        send(cache, tokenizer, text, salt_of(tenant, salt))
        assert work() == (0, 0)
    assert done == {(len(text), max(done)[1])}


def test_a_new_namespace_hashes_again_but_keeps_the_tokens(tokenizer, work):
    cache, text = PromptCache(2**26), text_of(random.Random(1), 2000)
    send(cache, tokenizer, text)
    _, hashed = work()
    for namespace in {"epoch": 1}, {"is_short": True}:
        send(cache, tokenizer, text, **namespace)
        assert work() == (0, hashed)


@pytest.mark.parametrize("length", [3, 2000])
def test_the_cache_keeps_to_its_bytes_and_keeps_what_is_in_use(tokenizer, work, length):
    cache, rng, limit = PromptCache(2**18), random.Random(2), 2**18
    texts = [f"{n}{text_of(rng, length)}" for n in range(12 if length > 3 else 600)]
    tracemalloc.start()
    try:
        for text in texts:
            send(cache, tokenizer, text)
            work()
            send(cache, tokenizer, texts[0])
            assert work() == (0, 0)
        held = tracemalloc.get_traced_memory()[0]
        del cache
        held -= tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert limit / 4 < held <= limit


def test_threads_that_evict_each_others_pieces_get_the_right_ids(tokenizer, short_pieces):
    cache, text = PromptCache(2**16), text_of(random.Random(3), 600)
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda n: send(cache, tokenizer, text[n % 7 : 20 * n]), range(80)))
    assert cache.used_bytes == sum(size for _, size in cache._entries.values()) <= 2**16


def test_a_text_that_is_far_too_long_is_not_tokenized(tokenizer, work):
    assert PromptCache(2**20).encode(tokenizer, "<s>ab 1 " * 10**5, SALT, 100, False) is None
    assert work() == (0, 0)
