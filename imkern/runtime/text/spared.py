"""The stretches of a text that the decoder spares. Stored spellings depend on all of this.

Each pattern takes a bounded number of steps for a character. A search holds the interpreter's lock,
so all but that for addresses, which format 4 fixes, see one block of a long text at a time.
"""

import re
from enum import IntEnum
from html.entities import html5

import regex


class Spared(IntEnum):
    """As in csrc/text/cells.h."""

    FREE = 0
    GUARDED = 1  # only a whole word that is disguised beyond doubt is read there
    DOTTED = 2  # a name such as a domain, unless all of it is one word with a stray dot
    KEPT = 3  # nothing changes


_BLOCK = re.compile(r".{1,65536}\Z|.{32768,65536}\n|.{32768,65536} |.{1,65536}", re.DOTALL)
_LINE = re.compile(r"[^\r\n]+")

_ENDINGS = "com|org|net|edu|gov|info|biz|io|co|uk|de|fr|ru|cn|ly|html?|txt|pdf|py|js|json|csv|exe"
_MAY_HAVE_ADDRESS = re.compile(r"[&/\\]|\.[a-z]{2}", re.IGNORECASE)
_ADDRESS = re.compile(
    r"(?P<entity>&[a-z]\w{1,31};?)|\b(?:[a-z]{2,9}://|www\.|[a-z]:\\\w\w)[!-~]+"
    r"|(?<![^\s(])[~.]{0,2}/[\w.-]{2,64}/[!-~]*"
    rf"|(?<![\w.@+-])[\w.@+-]{{2,128}}\.(?:{_ENDINGS})\b(?:/[!-~]*)?",
    re.IGNORECASE | re.ASCII,
)
# In any script and with invisible characters, since a forged domain must reach the model as it is.
_LABEL = r"[\w@+\-\u0300-\u036f\xad\u200b-\u200d\u2060\u24b6-\u24e9]"
_DOTTED = re.compile(
    rf"(?<!{_LABEL})(?<!{_LABEL}\.)(?P<name>(?:{_LABEL}++\.)+)(?P<ending>[a-z]{{2,24}}|[A-Z]{{2,24}})"
    r"(?![A-Za-z0-9])(?P<path>(?::\d{1,5})?/[!-~]*)?"
)
_SURE_ENDING = re.compile(rf"{_ENDINGS}|app|dev|ai|am|be|gl|it|me|tv|us", re.IGNORECASE)
_TWO_TOGETHER = re.compile(r"[^\W_]{2}")

_CODE = re.compile(
    r"""
    # Keys and lists
    " [ ]?: | ",[ ]?" | '[\w.-]{1,80}':[ ] | [\[{] ["'] | ^["'].*["'],$ | ^\S++(?<=,)$
    | ^(?: -[ ] )? [\w.-]++: (?: [ ]\S++ )?$
    # Calls, indices and operators
    | [\w\])>] [(\[] (?: [^)\]]{0,120}+ [)\]] | .{0,120} [(\[{,:]$ | $ )
    | [\w\])"'] [ ]? (?: [-+*/|&^%<>!=:]{0,2}= | => | -> | :: | && | \|\| | << ) [ ]? [^\s=)]
    # How a statement starts and ends
    | [{}\[(\\]$ | [\w)\]"'];$ | ^(?: [}\])] | \t | [ ]{2,40}\S | @\w++ (?:[.(]|$) | >>>[ ] )
    | ^(?: import[ ][\w.]++ (?: $ | , | [ ]as[ ] ) | from[ ]\S++[ ]import[ ] )
    | ^(?: return|raise|yield|del ) [ ]\S++$
    | ^(?: def|class|if|elif|else|for|while|with|try|except )\b .*:$
    | ^(?: \$|sudo|git|npm|pip|apt|docker|kubectl|curl|chmod|mkdir|SELECT|INSERT|UPDATE|CREATE )[ ]
    # Comments, placeholders, options and markup
    | ^(?: // | /\* | \#[ !a-z] .*[ <"] ) | \S[ ][ ]\#[ ] | [;,)][ ]++ (?: \# | // | /\* )
    | \{\w*+\} | %[sd(] | \$[{(] | \$[A-Z_]{3} | (?<!\S) (?: --[a-z]{2} | -[a-zA-Z]{1,3}[ ] )
    | `\w[^`]{0,80}` | </?[A-Za-z][\w:-]{0,40}+ (?: [ ][^<>]{0,200}+ )? /?>
    # Tables
    | \|[ ][^|]{1,80}+\| | \w\w\|\w\w | \t[^\t]{1,80}+\t | \S[ ]{3,40}\S\S
    | [,;] (?!(?<=\d,)\d{3}\b) [\w.-]{2} [^,;]{0,60}+ [,;] \S
    """,
    re.VERBOSE | re.ASCII,
)
_QUOTED = re.compile(
    r"""(?<!\\)"(?:[^"\\]++|\\.)*+"?|(?<![\w'])[rbf]?'[^']*+'?|`[^`]*+`|(?<!\S)(?:\#|//|/\*).*"""
)
_PLAIN_WORDS = re.compile(r"(?<!\S)(?:[A-Za-z][a-z']*+[,.!?:]?(?: ++|$)){4,}+")
# Those of English that are no keywords of common programming languages.
_FUNCTION_WORD = re.compile(
    r"\b(?:the|an?|that|you|your|it|was|are|to|of|my|me|we|our|i|very|please|what|have)\b(?!,)",
    re.IGNORECASE,
)

_WITH_DIGIT = re.compile(r"(?<![^\W_])(?<![A-Za-z!|][!|@$])[^\W_]++(?:[-/_.:][^\W_]++)*+")
# Such a word has had a slip, or is several words with digits for some of their letters.
_MISSPELT = re.compile(
    r"(?=.{5})[A-Za-z]?[a-z]*\d[a-z]*|(?=.{7})(?=.*[g-z])(?=.*\d[a-z]++\d)[A-Z]?[a-z013457]+"
)
_DIGIT, _LETTER = re.compile(r"\d"), re.compile(r"[^\W\d_]")
_TERM = re.compile(
    r"""
    # Measures
    (?<![\w.,]) (?<![A-Za-z!|][!|@$]) \d[\d.,]*+ [ ]? [^\s\d.,]{1,5}+ (?![^\s.,\d]) | °[A-Z]\b
    # Initials, unless the text around them is in capitals too, and identifiers
    | (?<![A-Z]{2}[ ]) \b[A-Z]{3,6}\b (?![ ][A-Z]{2})
    | \b (?=\w{0,80}?[^\W_]{2}) [^\W_]*+ (?:_++[^\W_]*+){1,4}+ \b
    # Masked words: those with a run of masks, short ones, and those that people usually mask
    | (?<![\w*]) (?: [A-Za-z]*+\*\*[\w*]* | (?=[A-Za-z]{1,4}\*)[A-Za-z*]{2,5}(?![\w*]) )
    | \b [A-Za-z]{1,2} [\#@$%&*!-]{2,8}+ [A-Za-z]*
    | (?<![\w*]) (?=[A-Za-z]*+\*) (?i: [a-z]{0,8}? (?: f[u*][c*]k | sh[i*][t*] | b[i*][t*][c*]h
        | [a*][s*]sh | d[i*]ck | d\*mn | b[a*][s*]t[a*]rd | p\*ss | n\*gg )) [\w*]*
    """,
    re.VERBOSE,
)

_OTHER_LETTER = r"[\p{L}--\p{Latin}--\p{Common}]"
_OTHER_WORD = regex.compile(
    rf"[\p{{Han}}\p{{Hiragana}}\p{{Katakana}}\p{{Hangul}}]++"
    rf"|(?<![\p{{L}}\p{{M}}])(?:{_OTHER_LETTER}\p{{M}}*+){{2,}}+(?!\p{{L}})",
    regex.VERSION1,
)
_LATIN_LETTER = re.compile("[A-Za-z]")
# Other scripts are written with these: marks of direction, unseen breaks, and wide ASCII.
_OF_OTHER_SCRIPTS = re.compile(
    r"(?<![A-Za-z])[\u200b-\u200f\u202a-\u202c\u2066-\u2069\u061c]++"
    r"|[\u200b-\u200f\u202a-\u202c\u2066-\u2069\u061c](?![A-Za-z])"
    r"|[\uff10-\uff19\u2460-\u2473]++|(?<![\uff21-\uff5a])[\uff21-\uff5a]{1,3}+(?![\uff21-\uff5a])"
)
_SIGN = re.compile(r"[‼⁉〰〽Ⓜ]\ufe0f|[㎡㎢㎠㎟]|(?<=[\dmdc ])ℓ(?!\w)")  # emoji and units

_INDICATORS = re.compile(r"[\U0001f1e6-\U0001f1ff]+")
# Each letter, and the second letters with which it makes a flag.
_REGIONS = (
    "A:CDEFGILMOQRSTUWXZ B:ABDEFGHIJLMNOQRSTVWYZ C:ACDFGHIKLMNOPQRUVWXYZ D:EGJKMOZ E:ACEGHRSTU "
    "F:IJKMOR G:ABDEFGHILMNPQRSTUWY H:KMNRTU I:CDELMNOQRST J:EMOP K:EGHIMNPRWYZ L:ABCIKRSTUVY "
    "M:ACDEFGHKLMNOPQRSTUVWXYZ N:ACEFGILOPRUZ O:M P:AEFGHKLMNRSTWY Q:A R:EOSUW "
    "S:ABCDEGHIJKLMNORSTVXYZ T:ACDFGHJKLMNORTVWZ U:AGKMNSYZ V:ACEGINU W:FS X:K Y:ET Z:AMW"
)
FLAGS = frozenset(
    "".join(chr(0x1F1E6 + ord(letter) - ord("A")) for letter in (region[0], second))
    for region in _REGIONS.split()
    for second in region[2:]
)


def mark(marks: bytearray, span: tuple[int, int], how: Spared) -> None:
    start, end = span
    marks[start:end] = bytes([how]) * (end - start)


def keep_addresses(text: str, marks: bytearray) -> None:
    """Also paths and HTML's entities. Format 4 spares nothing else."""
    for match in _ADDRESS.finditer(text) if _MAY_HAVE_ADDRESS.search(text) else ():
        if not match["entity"] or match[0][1:] in html5:
            mark(marks, match.span(), Spared.KEPT)


def by_kind(text: str) -> bytearray:
    """A `Spared` for each character."""
    marks = bytearray()
    for block in (match[0] for match in _BLOCK.finditer(text)):
        own = _lines(block)
        _guard_terms(block, own)
        _spare_names(block, own)
        if not block.isascii():
            _keep_emoji(block, own)
        marks += own
    return marks


def _lines(block: str) -> bytearray:
    """Code, data, tables and other scripts. Among many such lines, the others are code too."""
    marks, lines = bytearray(len(block)), [*_LINE.finditer(block)]
    in_code = [bool(_CODE.search(line[0].rstrip())) for line in lines]
    is_program = 3 * sum(in_code) >= len(lines) > 1
    for line, is_code in zip(lines, in_code, strict=True):
        is_foreign = _is_foreign(line[0])
        if is_code or is_program or is_foreign:
            own = _guarded(line[0], has_prose=not (is_program and line[0][0].isspace()))
            for match in _OF_OTHER_SCRIPTS.finditer(line[0]) if is_foreign else ():
                mark(own, match.span(), Spared.KEPT)
            marks[line.start() : line.end()] = own
    return marks


def _is_foreign(line: str) -> bool:
    if line.isascii():
        return False
    others = sum(map(len, _OTHER_WORD.findall(line, concurrent=False)))
    return 3 * others > len(_LATIN_LETTER.findall(line))


def _guarded(line: str, has_prose: bool) -> bytearray:
    """All but its English prose, unless that is in a string or a comment."""
    marks = bytearray([Spared.GUARDED]) * len(line)
    for words in _PLAIN_WORDS.finditer(line) if has_prose else ():
        if _FUNCTION_WORD.search(words[0]):
            mark(marks, words.span(), Spared.FREE)
    for quoted in _QUOTED.finditer(line) if Spared.FREE in marks else ():
        mark(marks, quoted.span(), Spared.GUARDED)
    return marks


def _guard(marks: bytearray, span: tuple[int, int]) -> None:
    start, end = span
    marks[start:end] = marks[start:end].replace(bytes([Spared.FREE]), bytes([Spared.GUARDED]))


def _guard_terms(block: str, marks: bytearray) -> None:
    """Product codes, measures, identifiers and masked words, wherever they stand."""
    for match in _WITH_DIGIT.finditer(block) if _DIGIT.search(block) else ():
        word = match[0]
        if _DIGIT.search(word) and _LETTER.search(word) and not _MISSPELT.fullmatch(word):
            _guard(marks, match.span())
    for match in _TERM.finditer(block):
        _guard(marks, match.span())


def _spare_names(block: str, marks: bytearray) -> None:
    """Domains, files and attributes, whatever their ending. Letters with dots are none."""
    for match in _DOTTED.finditer(block) if "." in block else ():
        if _TWO_TOGETHER.search(match["name"]):
            is_sure = match["path"] or _SURE_ENDING.fullmatch(match["ending"])
            is_plain = match[0].isascii() and not any(marks[match.start() : match.end()])
            mark(marks, match.span(), Spared.DOTTED if is_plain and not is_sure else Spared.KEPT)


def _keep_emoji(block: str, marks: bytearray) -> None:
    """A word in regional indicators may be flags by chance, but a text of them is not."""
    runs, flags = [*_INDICATORS.finditer(block)], []
    for run in runs:
        if FLAGS.issuperset(run[0][at : at + 2] for at in range(0, len(run[0]), 2)):
            flags.append(run)
    if 3 * sum(len(run[0]) for run in flags) < 2 * sum(len(run[0]) for run in runs):
        flags = []
    for match in *flags, *_SIGN.finditer(block):
        mark(marks, match.span(), Spared.KEPT)
