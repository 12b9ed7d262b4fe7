"""Words that a model's own embeddings hold to be alike. They stand in for a large thesaurus."""

import torch
from torch.nn.functional import normalize

from imkern.on_transformers.live import LiveClassifier
from imkern.runtime.text.edits import Synonyms
from imkern.tools.hardening.tying import token_counts, whole_words, word_table

_WORDS, _CANDIDATES, _NEIGHBOURS = 8000, 16_000, 16  # the commonest words, and the nearest to each
_LEAST_LIKE = 0.17  # a cosine
_DIRECTIONS = 3  # the largest tell how common a word is, and not what it means


@torch.no_grad()
def neighbours(classifier: LiveClassifier, frozen: LiveClassifier) -> Synonyms:
    """Opposites lie close too, so two words that get sure and different answers are not paired."""
    counts = token_counts(classifier)
    known = {word: token for word, token in whole_words(classifier).items() if word.islower()}
    words = sorted(known, key=lambda word: -float(counts[known[word]]))[:_CANDIDATES]
    if len(words) <= _NEIGHBOURS:
        return {}
    vectors = word_table(classifier)[[known[word] for word in words]].to("cpu", torch.float32)
    vectors = vectors - vectors.mean(0)
    common = torch.linalg.eigh(vectors.T @ vectors).eigenvectors[:, -_DIRECTIONS:]
    vectors = normalize(vectors - vectors @ common @ common.T)
    top = torch.from_numpy(frozen.text_logits([(word,) for word in words])).topk(2)
    answers, gaps = top.indices[:, 0], top.values[:, 0] - top.values[:, 1]
    sure, found = gaps > gaps.median(), {}
    for rows in torch.arange(min(_WORDS, len(words))).split(512):
        like = (vectors[rows] @ vectors.T).scatter_(1, rows[:, None], -1).topk(_NEIGHBOURS)
        differs = answers[like.indices] != answers[rows, None]
        kept = (like.values > _LEAST_LIKE) & ~(differs & sure[like.indices] & sure[rows, None])
        for row, others, keep in zip(rows.tolist(), like.indices, kept, strict=True):
            found[words[row]] = [words[other] for other in others[keep].tolist()]
    return found
