from collections import defaultdict

import pytest
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st

from router.errors import ApiError
from router.protocols.bodies.generation_body import SamplingFields
from router.text.detokenizer import Detokenizer
from router.text.stop_strings import StopStrings
from router.text.templates.chat_template import read_template
from router.text.tokenizer import TemplateOptions, Tokenizer
from stage.api import SetupError
from tests.support.models.checkpoints import VOCAB, save_tokenizer

KNOWN = defaultdict(dict)  # so that each case meets the texts that earlier ones have left


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return Tokenizer.load(tiny, optional=False)


def pieces(decode, tokens, context=()):
    detokenizer = Detokenizer(decode, context, KNOWN[decode])
    return [*map(detokenizer.push, tokens), detokenizer.flush()]


@given(tokens=st.lists(st.integers(0, VOCAB - 1), max_size=30))
def test_pieces_join_to_the_text_of_any_tokens(tokenizer, tokens):
    assert "".join(pieces(tokenizer.decode, tokens)) == tokenizer.decode(tokens)


def test_a_character_is_held_back_until_it_is_complete(tokenizer):
    tokens = tokenizer.encode("a€b", add_special_tokens=False)
    assert pieces(tokenizer.decode, tokens) == ["a", "", "", "€", "b", ""]
    assert pieces(tokenizer.decode, tokens[:2]) == ["a", "", "\ufffd"]
    assert pieces(tokenizer.decode, tokens[2:], context=tokens[:2]) == ["", "€", "b", ""]


@pytest.mark.parametrize("spelling", ["", "\N{REPLACEMENT CHARACTER}"])
def test_tokens_that_never_make_a_character_do_not_pile_up(spelling):
    lengths = []
    detokenizer = Detokenizer(lambda ids: lengths.append(len(ids)) or spelling * len(ids), ())
    text = "".join(detokenizer.push(7) for _ in range(5000)) + detokenizer.flush()
    assert text == spelling * 5000
    assert max(lengths) <= 512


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


@pytest.mark.slow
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
        Tokenizer.load(tmp_path, optional=False).template.render(
            [{"role": "user", "content": "hi"}]
        )
    assert caught.value.status == 400


@given(
    parts=st.lists(st.text("ab", max_size=3), min_size=1, max_size=8),
    stops=st.lists(st.text("ab", min_size=1, max_size=4), max_size=3),
)
def test_text_is_cut_at_the_first_stop_string_however_it_is_divided(parts, stops):
    matcher, seen, sent = StopStrings(stops), "", ""
    for number, part in enumerate(parts, 1):
        seen += part
        sent += matcher.push(part, may_match=True, is_last=number == len(parts))
        assert bool(matcher.matched) == any(stop in seen for stop in stops)
        if matcher.matched:
            break
    assert sent == seen[: min((seen.find(s) for s in stops if s in seen), default=None)]


def test_every_byte_has_its_spelling(tokenizer):
    assert {tokenizer.token_bytes(token) for token in range(3, VOCAB)} == {
        bytes([b]) for b in range(256)
    }
    text = "a €😀\u00ad\n"
    tokens = tokenizer.encode(text, add_special_tokens=False)
    assert b"".join(map(tokenizer.token_bytes, tokens)) == text.encode()


def test_spellings_keep_the_spaces_and_the_bytes_of_a_sentencepiece_vocabulary():
    steps = tokenizers.decoders
    words = tokenizers.Tokenizer(tokenizers.models.BPE({".": 0, "▁one": 1, "<0xE2>": 2}, []))
    words.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1, 0)]
    )
    tokenizer = Tokenizer(transformers.PreTrainedTokenizerFast(tokenizer_object=words))
    assert [tokenizer.token_bytes(token) for token in (1, 2, 99)] == [b" one", b"\xe2", b""]


def test_a_long_text_of_few_tokens_is_not_taken_for_too_long(tokenizer):
    assert not tokenizer.surely_exceeds("<|endoftext|>" * 1000, 1000)
    assert tokenizer.surely_exceeds("<|endoftext|>" * 5000, 1000)
    assert not tokenizer.surely_exceeds("<|endoftext|>" * 50_000, 50_000)


def test_a_template_is_given_as_itself_or_in_a_file_as_editors_save_it(tmp_path):
    (tmp_path / "t").write_bytes(b"\xef\xbb\xbf{{ a }}\r\nb")
    assert read_template(str(tmp_path / "t")) == read_template("{{ a }}\nb") == "{{ a }}\nb"


@pytest.mark.parametrize(
    ("option", "message"), [("none.jinja", "No such file"), ("{% if %}", "not valid Jinja: line 1")]
)
def test_a_bad_template_is_a_start_up_error(tiny, option, message):
    with pytest.raises(SetupError, match=message):
        Tokenizer.load(tiny, optional=False, options=TemplateOptions(read_template(option)))


def test_a_bad_default_of_the_models_is_a_start_up_error():
    assert SamplingFields.defaults({"top_k": 5, "top_p": None, "num_beams": 1}) == {"top_k": 5}
    with pytest.raises(SetupError, match=r"generation_config.json has a bad top_p: .* 1"):
        SamplingFields.defaults({"top_p": 7})


LLAMA3_SPLIT = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s+"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "splits_by_regex", "expected"),
    [("mistral", True, ["1", "2"]), ("llama", True, ["12"]), ("mistral", False, ["▁12"])],
)
def test_only_mistrals_wrong_regex_is_mended(tmp_path, family, splits_by_regex, expected):
    """Mistral's own regex splits digits. transformers looks only at large vocabularies."""
    words = ["?", "1", "2", "12", "▁12", "Regex", *(f"w{n}" for n in range(100_000))]
    backend = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({w: i for i, w in enumerate(words)}, "?")
    )
    steps = tokenizers.pre_tokenizers
    split = steps.Split(tokenizers.Regex(LLAMA3_SPLIT), "isolated")
    by_regex = steps.Sequence([split, steps.ByteLevel(add_prefix_space=False, use_regex=False)])
    backend.pre_tokenizer = by_regex if splits_by_regex else steps.Metaspace()
    backend.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "config.json").write_text(
        f'{{"model_type": "{family}", "transformers_version": "4.50.0"}}'
    )
    loaded = Tokenizer.load(tmp_path, optional=False)
    assert list(map(loaded.id_to_token, loaded.encode("12", add_special_tokens=False))) == expected
