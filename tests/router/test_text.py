import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from router.errors import ApiError
from router.text import Detokenizer, Tokenizer
from tests.support.checkpoints import VOCAB, save_tokenizer


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return Tokenizer.load(tiny, optional=False)


def pieces(decode, tokens, context=()):
    detokenizer = Detokenizer(decode, context)
    return [*map(detokenizer.push, tokens), detokenizer.rest()]


@given(tokens=st.lists(st.integers(0, VOCAB - 1), max_size=30))
def test_pieces_join_to_the_text_of_any_tokens(tokenizer, tokens):
    assert "".join(pieces(tokenizer.decode, tokens)) == tokenizer.decode(tokens)


def test_a_character_is_held_back_until_it_is_complete(tokenizer):
    tokens = tokenizer.encode("a€b", add_special_tokens=False)
    assert pieces(tokenizer.decode, tokens) == ["a", "", "", "€", "b", ""]
    assert pieces(tokenizer.decode, tokens[:2]) == ["a", "", "\ufffd"]
    assert pieces(tokenizer.decode, tokens[2:], context=tokens[:2]) == ["", "€", "b", ""]


def test_a_word_keeps_its_leading_space_after_the_prompt():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"▁one": 0, "▁two": 1}, "▁one"))
    words.decoder = tokenizers.decoders.Metaspace()
    assert pieces(words.decode, [1, 0], context=[0]) == [" two", " one", ""]


@pytest.mark.parametrize(("prompt", "reply"), [("鑫淼", "犇"), ("a😀\n", "\n"), ("😀😀a", "é")])
def test_bytes_that_continue_the_prompts_bytes_are_not_garbled(prompt, reply):
    vocab = {f"<0x{byte:02X}>": byte for byte in range(256)}
    fallback = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [], byte_fallback=True))
    fallback.decoder = tokenizers.decoders.ByteFallback()
    assert "".join(pieces(fallback.decode, reply.encode(), prompt.encode())) == reply


@given(text=st.text(min_size=1))
def test_the_tokens_shares_of_a_text_join_to_it(tokenizer, text):
    shares = tokenizer.split(text, add_special_tokens=True)
    assert ("".join(shares), len(shares)) == (text, len(text.encode()))


def test_a_chat_ends_on_the_token_that_closes_a_turn_as_well_as_on_eos(tokenizer):
    assert tokenizer.end_of_turn == {0, 2}


@pytest.mark.parametrize(
    ("template", "message"), [(None, "no chat template"), ("{{ raise_exception('odd') }}", "odd")]
)
def test_a_chat_that_cannot_be_rendered_is_the_clients_error(tmp_path, template, message):
    save_tokenizer(tmp_path, template)
    with pytest.raises(ApiError, match=message) as caught:
        Tokenizer.load(tmp_path, optional=False).render([{"role": "user", "content": "hi"}])
    assert caught.value.status == 400
