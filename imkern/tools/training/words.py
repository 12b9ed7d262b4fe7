"""Training against words: each row is replaced by the worst changed text that a search finds."""

import math
import random
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor
from torch.nn.functional import cross_entropy

from imkern.on_transformers.copies import shared_copy
from imkern.on_transformers.live import LiveClassifier
from imkern.runtime.data.rows import Text
from imkern.runtime.text.candidates import RandomChanges, SynonymsOf, runs_of
from imkern.runtime.text.disguises import LOSSY, disguised
from imkern.runtime.text.edits import Place, changed, words_of
from imkern.runtime.text.tokenizer import Tokens
from imkern.tools.training.schedule import MicroBatch

PERIOD = 8  # steps that share one snapshot of the model
_ROUNDS, _TRIES = 2, 4  # each round starts from the worst text so far
CLEAN = 0.25  # the share of the rows that stay as they are
_SYNONYMS_ONLY = 0.5  # if they are favoured, this share of the changed rows gets no slip
_DISGUISED, _FILLED, _FILLER = 0.1, 0.35, 3  # shares of the others, and the most texts on a side
_CUT, _LEAST_KEPT = 0.5, 0.4  # the share of a filter's rows that are cut, and of a row's words

Key = tuple[int, int]  # a step and a row


class Opponent(NamedTuple):
    """One who wants only the `flagged` rows misread, and hides them among `honest` texts."""

    flagged: frozenset[int]
    honest: Sequence[Text]


class _Start(NamedTuple):
    text: Text
    before: str = ""
    after: str = ""

    def changed(self, changes: dict[Place, str]) -> Text:
        first, *rest = changed(self.text, *changes.items())
        return self.before + first + self.after, *rest


class WordSearch:
    """Searches for the changed text with the highest loss.

    The result depends only on the seed, the step, the row and the model. A share `clean` of the
    rows stays unchanged, and so does any row past the end of `texts`.

    A slip that destroys a telling word always has a high loss, and can crowd out the synonyms.
    `favour_synonyms` prevents that, at some cost in robustness to slips.
    """

    def __init__(
        self,
        texts: Sequence[Text],
        synonyms: SynonymsOf,
        seed: int,
        backend: str,
        clean: float = CLEAN,
        opponent: Opponent | None = None,
        favour_synonyms: bool = False,
    ) -> None:
        self.texts, self.synonyms, self._seed, self._backend = texts, synonyms, seed, backend
        self._clean, self._opponent, self._favour = clean, opponent, favour_synonyms

    def _start(self, row: int, chooser: random.Random, spelt: bool) -> _Start:
        """A filter learns from parts of rows, so that no single phrase carries a flagged one.

        Honest rows are cut and filled too, so that neither length nor a mix of topics is a sign.
        """
        text = self.texts[row]
        if self._opponent and chooser.random() < _CUT:
            words = text[0].split()
            count = math.ceil(chooser.uniform(_LEAST_KEPT, 1) * len(words))
            text = (" ".join(words[(at := chooser.randint(0, len(words) - count)) : at + count]),)
        if spelt and chooser.random() < _DISGUISED:
            text = disguised(text, chooser.choice(LOSSY), chooser.random())
        if not (self._opponent and self._opponent.honest and chooser.random() < _FILLED):
            return _Start(text)
        honest = self._opponent.honest
        sides = (chooser.choices(honest, k=chooser.randint(0, _FILLER)) for _ in "ab")
        before, after = ([part for filler in side for part in filler] for side in sides)
        return _Start(text, " ".join([*before, ""]), " ".join(["", *after]))

    def __call__(
        self,
        classifier: LiveClassifier,
        micro_batches: Sequence[MicroBatch],
        targets: Tensor,
        temperature: float,
    ) -> dict[Key, Tokens]:
        """The tokens of the worst text that was found, for each row that is changed."""
        spelling = classifier.encoder.tokenizer.spelling
        draw = RandomChanges(self.synonyms, spelling.correct if spelling else None)
        choosers = {
            (micro.step, row): random.Random(f"{self._seed} {micro.step} {row}")
            for micro in micro_batches
            for row in micro.rows
        }
        starts = {
            key: self._start(key[1], chooser, bool(spelling))
            for key, chooser in choosers.items()
            if key[1] < len(self.texts) and chooser.random() >= self._clean
        }
        if not starts:
            return {}
        synonyms_only = {
            key for key in starts if self._favour and choosers[key].random() < _SYNONYMS_ONLY
        }
        frozen = self._snapshot(classifier)
        worst: dict[Key, tuple[float, dict[Place, str], Tokens]] = {}
        for _ in range(_ROUNDS):
            trials = []
            for key, start in starts.items():
                earlier = worst[key][1] if key in worst else {}
                if not self._opponent or key[1] in self._opponent.flagged:
                    # An evader also edits numbers, which often give a flagged text away.
                    words = (runs_of if self._opponent else words_of)(start.text)
                    chooser, only = choosers[key], key in synonyms_only
                    trials += [(key, draw(words, earlier, chooser, only)) for _ in range(_TRIES)]
                elif key not in worst:  # an honest writer makes a slip or none, and does not search
                    drawn = draw(words_of(start.text), {}, choosers[key])
                    trials.append((key, dict([*drawn.items()][: choosers[key].randint(0, 1)])))
            if not trials:
                break
            tokens, logits = frozen.deciding([starts[key].changed(tried) for key, tried in trials])
            wanted = targets[[row for (_, row), _ in trials]]
            softened = wanted.new_tensor(logits) / temperature
            losses = cross_entropy(softened, wanted, reduction="none").tolist()
            for (key, changes), window, loss in zip(trials, tokens, losses, strict=True):
                if key not in worst or loss > worst[key][0]:
                    worst[key] = loss, changes, window
        return {key: tokens for key, (_, _, tokens) in worst.items()}

    def _snapshot(self, classifier: LiveClassifier) -> LiveClassifier:
        alone = classifier.alone().on(shared_copy(classifier.model))
        return alone.in_int8(self._backend) or alone.frozen(None, self._backend)
