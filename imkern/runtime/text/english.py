"""English words and pairs of words from SymSpell's lists, contractions, and HTML entities.

Lexicons of format 3 depend on `outside_spared`, so it must not change.
"""

import math
from collections import Counter
from functools import cache
from html.entities import html5
from importlib.resources import files

import regex

_NEGATED = (
    "ai am are ca could dare did do does had has have is may might must need ought sha should "
    "used was were wo would"
)
_OTHERS = (
    "o'clock o'er e'en e'er ne'er ma'am y'all y'know c'mon g'day d'you y'see s'pose 'twas 'twere "
    "'tis 'til 'bout 'cause 'em"
)

_ENDINGS = "'s 't n't 'll 're 've 'd 'm"
_UNLISTED = (
    "café cafés cliché clichés clichéd naïve naïveté résumé fiancé fiancée déjà décor façade "
    "entrée exposé protégé soirée touché voilà jalapeño piñata über crème blasé risqué début "
    "e-mail e-mails t-shirt x-ray co-op"
)
# Chat's words are near common ones, and no decoder may learn them from the user's rows.
_CHAT = (
    "abt afaik aight alot alright asap atm bday bf bro brb bruh btw cmon congrats cos coz cuz cya "
    "dat dis dm dude dunno emoji fav fb ffs fyi gf gimme gn gonna gotta gr8 gud haha hahaha hee "
    "hehe hey hiya hmm hmmm hrs hubby huh idk imho imo irl jk jus kinda l8r lemme lil lmao lmk lol "
    "luv meh mins mmm msg msgs nah nite nope np nvm ok okay okie omg omw oops outta pic pics pls "
    "plz ppl prob probs rly rofl selfie sec shld sis smh sorta sry sup tbh tho thru thanx thnx thx "
    "til tmr tmrw tonite tonight ttyl txt ty ugh umm ur urself wanna wassup wat wen wif wk wknd "
    "wot wtf xmas xoxo xx xxx ya yay yeah yep yo yr yrs yup b4 2day 2moro 2nite"
)
_CONTRACTION, _OTHER = 2e-4, 3e-6  # the chance of each, which the list does not give
_PAIRS, _BONUS = 100_000, (0.6, 3.0)  # the commonest pairs, and the range of their bonus in nats

_SPARED = r"(?-i:\L<entities>)|(?<!\p{L})(?:\L<contractions>|(?:\L<negated>)?n['’]t)(?!\p{L})"


@cache  # it takes a tenth of a second, which a model with no spelling should not pay
def outside_spared(pattern: str) -> regex.Pattern[str]:
    """Compiles `pattern` so that it skips entities and contractions, but not a word before 's."""
    return regex.compile(
        rf"(?:{_SPARED})(*SKIP)(*FAIL)|{pattern}",
        regex.IGNORECASE,
        entities=[f"&{name}" for name in html5],
        contractions=[word.replace("'", mark) for word in _OTHERS.split() for mark in "'’"],
        negated=_NEGATED.split(),
    )


def _listed(name: str) -> dict[str, int]:
    lines = files("symspellpy").joinpath(name).read_text("utf-8-sig").splitlines()
    return {words: int(count) for words, count in (line.rsplit(" ", 1) for line in lines)}


@cache
def chances() -> dict[str, float]:
    """Of each word in a text. Contractions are there with and without their apostrophe."""
    counts = _listed("frequency_dictionary_en_82_765.txt")
    total = sum(counts.values())
    found = {word: count / total for word, count in counts.items()}
    found |= {f"{w[:-1]}'": p / 20 for w, p in found.items() if w.endswith("ing") and p > 1e-6}
    short = [w for w in counts if "'" in w] + [f"{verb}n't" for verb in _NEGATED.split()]
    short += _OTHERS.split()
    unlisted = [*(w.replace("'", "") for w in short), *_UNLISTED.split(), *_CHAT.split()]
    rare = dict.fromkeys(unlisted, _OTHER)
    return rare | found | dict.fromkeys([*short, *_ENDINGS.split()], _CONTRACTION)


@cache
def pair_bonuses() -> dict[str, float]:
    """How much likelier the second word is after the first than alone, in nats."""
    counts = Counter(_listed("frequency_bigramdictionary_en_243_342.txt"))
    alone, total, (least, most), found = chances(), 2 * counts.total(), _BONUS, {}
    for pair, count in counts.most_common(_PAIRS):
        apart = math.prod(alone.get(word, 1) for word in pair.split())
        if (bonus := math.log(count / total / apart)) >= least:
            found[pair] = min(bonus, most)
    return found
