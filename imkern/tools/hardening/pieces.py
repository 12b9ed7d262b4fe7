"""Fitting the pieces that typos break into, so that their embeddings add up to the word's.

With e an embedding less the mean token's, n a count and p a typo's chance, the moves d minimise

    Σ n_w p |Σ (e + d) over the typo's tokens - Σ e over the word's|² + Σ n_t |d_t|²

over every typo of every word w, and every token t. The second sum holds common tokens in place.
The words and counts are those of English at large, as in tying.py.

Only the few directions that the model's answer depends on most are fitted. The other directions
tell the model that a token is a piece of a word, and fitting those too makes it far easier to fool.
"""

import random
from collections.abc import Sequence

import numpy
import torch
from scipy import sparse
from scipy.sparse.linalg import cg
from torch import Tensor
from torch.nn.functional import normalize

from imkern.on_transformers.live import LiveClassifier
from imkern.runtime.data.rows import Text
from imkern.runtime.predict.decisions import gaps
from imkern.runtime.text.candidates import random_typo
from imkern.runtime.text.edits import WORD, changed, distinct_typos, words_of
from imkern.runtime.text.tokenizer import Tokenizer
from imkern.tools.hardening.tying import token_counts, word_counts, word_table

_FITTED = 1 / 24  # of an embedding's directions
_PROBES = 640  # texts whose gradients choose those directions
_MISTYPED = 0.4  # the share of their words that get a typo
_MOST_WORDS, _LONGEST = 5000, 40
_TYPOS = 3.0  # a word's Σ p: how much its typos count beside its clean uses
_UNSEEN = 0.3  # added to every count


def fit_pieces(classifier: LiveClassifier, texts: Sequence[Text]) -> None:
    """Changes the classifier's word embeddings in place. The texts choose only the directions."""
    table = word_table(classifier)
    words = [entry for entry in word_counts().items() if WORD.fullmatch(entry[0])][:_MOST_WORDS]
    if not words:
        return
    mistyped = [sorted(distinct_typos(word)) for word, _ in words]
    sizes, tokenizer = numpy.array([*map(len, mistyped)]), classifier.encoder.tokenizer
    pieces = _bags(tokenizer, [typo for some in mistyped for typo in some], len(table))
    whole = _bags(tokenizer, [word for word, _ in words], len(table))
    weights = _TYPOS * numpy.array([count for _, count in words]) / sizes
    weighted = pieces.T @ sparse.diags(weights.repeat(sizes))

    counts, directions = token_counts(classifier), _directions(classifier, texts, table)
    counts[[*tokenizer.special_ids]] = 0
    along = table.detach().cpu().float() @ directions
    centred = (along - normalize(counts.sqrt(), 1, 0) @ along).numpy()
    errors = (whole @ centred).repeat(sizes, 0) - pieces @ centred
    normal = (weighted @ pieces + sparse.diags(counts.numpy() + _UNSEEN)).tocsr()
    jacobi = sparse.diags(1 / normal.diagonal())
    moves = [cg(normal, column, M=jacobi)[0] for column in (weighted @ errors).T]
    table.data += (torch.from_numpy(numpy.stack(moves, 1)).float() @ directions.T).to(table)


def _bags(tokenizer: Tokenizer, words: Sequence[str], tokens: int) -> sparse.csr_matrix:
    """[words, tokens]: how often each word holds each token that is not special."""
    found = tokenizer.whole([(f" {word}",) for word in words], special=False)
    split, special = (pieces.tokens.ids for pieces in found), tokenizer.special_ids
    held = [(row, token) for row, ids in enumerate(split) for token in ids if token not in special]
    places = numpy.array(held, numpy.int64).reshape(-1, 2).T
    return sparse.csr_matrix((numpy.ones(len(held)), tuple(places)), (len(words), tokens))


def _directions(classifier: LiveClassifier, texts: Sequence[Text], table: Tensor) -> Tensor:
    """[width, few]: the principal directions of the gap's gradients, on mistyped texts."""
    chooser = random.Random(0)

    def mistyped(text: Text) -> Text:
        changes = [
            (place, random_typo(word, chooser))
            for place, word in words_of(text).items()
            if len(word) <= _LONGEST and chooser.random() < _MISTYPED
        ]
        return changed(text, *changes)

    tokens, width = classifier.encoder.tokens([*map(mistyped, texts[:_PROBES])]), table.shape[1]
    moment = torch.zeros(width, width, dtype=torch.float64)
    for chosen in classifier.batches(tokens, share=0.5):
        logits = classifier.forward([tokens[i] for i in chosen])
        (slopes,) = torch.autograd.grad(gaps(logits, logits.argmax(1)).sum(), table)
        units = normalize(slopes[slopes.any(1)].cpu().double()).nan_to_num()
        moment += units.T @ units
    rising: Tensor = torch.linalg.eigh(moment).eigenvectors
    return rising[:, -max(1, round(_FITTED * width)) :].float()
