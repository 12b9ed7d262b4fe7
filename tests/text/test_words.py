"""A tagger's words and entities."""

import pytest

from imkern.on_transformers.spelling import with_spelling
from imkern.on_transformers.tokenizer import tokenizer_of
from imkern.runtime.predict.entities import entities_of, spans_of
from tests.text.test_tokenizer import DECODER
from tests.text.tiny_tokenizers import KINDS, hard_texts, tiny

WORDS = {
    "Regards,\nAnna Keller.": "Regards , Anna Keller .",
    'said "Anna"\t(Keller) [Berlin]': 'said " Anna " ( Keller ) [ Berlin ]',
    "  Anna\r\n\r\n   Keller\xa0Berlin ": "Anna Keller Berlin",
    "我在北京住。": "我 在 北 京 住 。",
    "Anna在Berlin": "Anna 在 Berlin",
    "naïve cafe\u0301s Anna2024 Ёж": "naïve cafe\u0301s Anna2024 Ёж",
    "Anna. Jose\u0301": "Anna . Jose\u0301",
    " \n": "",
}


def words_in(tokenizer, text):
    return [text[word.start : word.end] for word in tokenizer.whole([(text,)])[0].words]


@pytest.mark.parametrize("kind", KINDS)
def test_words_are_the_same_under_every_kind_of_tokenizer(kind):
    tokenizer = tokenizer_of(tiny(kind))
    for text, expected in WORDS.items():
        assert words_in(tokenizer, text) == expected.split()


@pytest.mark.parametrize("kind", ["roberta", "xlm-roberta"])
def test_a_symbols_marks_do_not_tie_a_name_to_it(kind):
    assert words_in(tokenizer_of(tiny(kind)), "\u2764\ufe0fAnna") == ["\u2764\ufe0f", "Anna"]


@pytest.mark.parametrize("kind", KINDS)
def test_words_are_in_order_and_start_at_their_tokens(kind):
    texts = hard_texts(30)
    for text, pieces in zip(texts, tokenizer_of(tiny(kind)).whole([*zip(texts)]), strict=True):
        reached = 0
        for position, start, end in pieces.words:
            first, last = pieces.spans[position]
            assert reached <= start < end
            assert first <= start < last
            assert text[start:end] == text[start:end].strip()
            reached = end


@pytest.mark.parametrize("kind", ["bert", "roberta", "xlm-roberta"])
def test_corrected_words_stand_in_the_callers_text(kind):
    tokenizer = tokenizer_of(with_spelling(tiny(kind), DECODER))
    assert words_in(tokenizer, "the f i l m,\nwas g00d") == ["the", "f i l m", ",", "was", "g00d"]


@pytest.mark.parametrize(
    "tags",
    [
        "B-PER I-PER B-PER O B-LOC I-LOC I-LOC",
        "I-PER I-PER B-PER O I-LOC I-LOC I-LOC",
        "B-PER E-PER S-PER O B-LOC I-LOC E-LOC",
        "B_PER L_PER U_PER O B_LOC I_LOC L_LOC",
        "B-PER E-PER S-PER O B-LOC M-LOC E-LOC",
        "I-PER E-PER I-PER O LOC LOC LOC",
        "b-PER l-PER l-PER O i-LOC i-LOC i-LOC",
    ],
)
def test_every_scheme_gives_the_same_spans(tags):
    assert spans_of(tags.split()) == [(0, 1, "PER"), (2, 2, "PER"), (4, 6, "LOC")]


def test_a_span_ends_at_another_type_and_at_a_word_with_no_tag():
    tags = ["B-A", "I-B", None, "I-B", "S-B", "E-B", "ZIP-CODE", "B-ZIP-CODE", "I-ZIP-CODE"]
    single = [(0, 0, "A"), (1, 1, "B"), (3, 3, "B"), (4, 4, "B"), (5, 5, "B"), (6, 6, "ZIP-CODE")]
    assert spans_of(tags) == [*single, (7, 8, "ZIP-CODE")]


@pytest.mark.parametrize("kind", ["bert", "roberta", "xlm-roberta", "deberta-v2", "modernbert"])
def test_a_name_after_a_newline_is_found_whole(kind):
    text = "Regards,\nAnna Keller."
    words = tokenizer_of(tiny(kind)).whole([(text,)])[0].words
    found = entities_of(text, words, ["O", "O", "B-PER", "L-PER", "O"], [1, 1, 0.5, 1, 1])
    entity = {"entity_group": "PER", "score": 0.75, "word": "Anna Keller", "start": 9, "end": 20}
    assert found == [entity]
