"""Fitting the embeddings of the pieces that typos break into."""

from collections import Counter
from string import ascii_lowercase

import pytest
import torch
import transformers

from imkern.on_transformers.live import LiveClassifier
from imkern.runtime.data.synonyms import Thesaurus
from imkern.runtime.text import english
from imkern.runtime.text.edits import typos
from imkern.tools.hardening.pieces import fit_pieces
from imkern.tools.hardening.tying import tie_embeddings, token_counts
from tests.support import tiny_classifier
from tests.warp.cases import TOKENIZER as WHOLE_WORDS
from tests.warp.cases import classifier_of

LETTERS = ascii_lowercase.replace("x", "")  # so that some typos are unknown
VOCABULARY = [
    *("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "film", "superb", "dreadful", "!"),
    *("sup", "##erb", "dread", "##ful", *LETTERS, *(f"##{letter}" for letter in LETTERS)),
]
TOKENIZER = transformers.BertTokenizer({token: i for i, token in enumerate(VOCABULARY)})
TEXTS = [("the film", "superb !")] * 30 + [("dreadful", "the films")] * 20
COUNTS = Counter(the=50, film=30, superb=30, dreadful=20, films=20)  # in 100,000 words


def know(monkeypatch, counts):
    monkeypatch.setattr(english, "chances", lambda: {w: n / 1e5 for w, n in counts.items()})


@pytest.fixture(autouse=True)
def _few_english_words(monkeypatch):
    know(monkeypatch, COUNTS)


def fitted(model, tokenizer, texts):
    """The embeddings before, and their moves."""
    table = model.get_input_embeddings().weight
    before = table.detach().double()
    fit_pieces(LiveClassifier(model, tokenizer), texts)
    assert all(weight.grad is None for weight in model.parameters())
    return before, table.detach().double() - before


def bag(word):
    ids = torch.tensor(TOKENIZER(word, add_special_tokens=False)["input_ids"])
    return ids[ids > 4].bincount(minlength=len(VOCABULARY)).double()


def test_the_moves_minimise_the_stated_sum_in_a_few_directions():
    torch.manual_seed(0)
    model = tiny_classifier(labels=3, hidden=48, vocab_size=len(VOCABULARY))
    before, moves = fitted(model, TOKENIZER, TEXTS)
    _, sizes, directions = torch.linalg.svd(moves)
    assert (sizes > 1e-5 * sizes[0]).sum() == 2

    counts = token_counts(LiveClassifier(model, TOKENIZER)).double()
    roots = counts.sqrt() * (torch.arange(len(counts)) > 4)
    e = (before - roots @ before / roots.sum()) @ directions[:2].T
    left, right = [(counts + 0.3).sqrt().diag()], [torch.zeros_like(e)]
    for word, count in COUNTS.items():
        bags = torch.stack([bag(typo) for typo in {*typos(word)} - {word}])
        weight = (3 * count / len(bags)) ** 0.5
        left.append(weight * bags)
        right.append(weight * (bag(word) - bags) @ e)
    best = torch.linalg.lstsq(torch.cat(left), torch.cat(right)).solution
    assert torch.dist(moves @ directions[:2].T, best) < 1e-3 * best.norm()
    still = [*range(5), VOCABULARY.index("!")]
    assert not moves[still].any()


def test_the_directions_are_those_that_the_answer_depends_on():
    """This model reads two coordinates of its embeddings."""
    torch.manual_seed(0)
    model = tiny_classifier(hidden=48, vocab_size=len(VOCABULARY))
    read = (torch.arange(48) < 2).float()
    model.get_input_embeddings().register_forward_hook(lambda _, __, e: e * read)
    moves = fitted(model, TOKENIZER, TEXTS)[1]
    assert moves[:, 2:].norm() < 1e-6 * moves.norm()


@pytest.mark.parametrize("counts", [{}, {"zzzz": 1}])
def test_nothing_moves_without_a_word_that_has_pieces(counts, monkeypatch):
    know(monkeypatch, counts)
    texts = [("1 + 2",), ("a" * 10_000,), ("a goood film",)]
    assert not fitted(tiny_classifier(), WHOLE_WORDS, texts)[1].any()


@pytest.mark.parametrize("family", ["distilbert", "modernbert", "albert", "gpt2"])
def test_a_typo_that_is_a_word_moves_in_any_family(family, monkeypatch):
    know(monkeypatch, {"goood": 1, "bad": 1})
    moves = fitted(classifier_of(family), WHOLE_WORDS, [("a goood film",), ("bad",)])[1]
    assert moves.any(1).nonzero().flatten().tolist() == [WHOLE_WORDS.vocab["good"]]


@pytest.mark.parametrize("with_typos", [True, False])
def test_tying_can_leave_the_pieces_alone(with_typos):
    model = tiny_classifier(vocab_size=len(VOCABULARY))
    piece = model.get_input_embeddings().weight[VOCABULARY.index("##erb")]
    before = piece.clone()
    tie_embeddings(LiveClassifier(model, TOKENIZER), Thesaurus([["film", "the"]]), with_typos)
    assert torch.equal(piece, before) != with_typos
