"""Honest texts that are dense in symbols, or in other scripts, for benches/spelling.py.

Python and C are read from the Python that runs it. JSON, JavaScript and the translations into other
scripts are read from the system's files under /usr.
Codes, units, domains and emoji are generated.
"""

import ast
import gettext
import io
import json
import string
import sysconfig
import tokenize
from contextlib import suppress
from pathlib import Path

import regex

from imkern.runtime.text.spared import FLAGS

LANGUAGES = "ru", "uk", "el", "he", "ar", "th", "hi", "zh_CN", "ja", "ko"
_FILES, _LONGEST = 60, 600
_PICTURE = regex.compile(r"\p{Emoji_Presentation}")
_BRANDS = "paypal amazon google microsoft apple netflix facebook chase login secure account bank"
_ENDINGS = "com app top xyz shop click online site support live link cc tk co.uk com.br bank zip"
_UNITS = "°C °F kg mg ml km/h mph kWh mAh µm m² GB Mbps ft lbs oz Hz dB Ω % mmHg rpm psi ms in"
_MASKED = "f*** f**k f*ck sh*t s**t b*tch a** a**hole d*mn f***ing bullsh*t cr*p h*ll f#@k p*ssed"
_FRAMES = "{}", "My order is {}, thanks.", "Please check {} today", "We got {} and then {} again"


def _some(chooser, items, count):
    items = sorted(set(items))
    return chooser.sample(items, min(count, len(items)))


def _sources(chooser, paths):
    files = (path for path in paths if path.is_file())
    return [path.read_text(errors="replace") for path in _some(chooser, files, _FILES)]


def python_lines(source):
    """Those that start outside any string, so no line of a docstring is among them."""
    tokens = tokenize.generate_tokens(io.StringIO(source).readline)
    starts = {token.start[0] for token in tokens if token.type in (tokenize.NAME, tokenize.OP)}
    lines = source.split("\n")
    return [lines[number - 1].strip() for number in sorted(starts)]


def python_functions(source):
    lines = source.split("\n")
    functions = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.FunctionDef))
    return ["\n".join(lines[node.lineno - 1 : node.end_lineno]) for node in functions]


def json_rows(value):
    """Each object or list that is short enough, compact and with spaces."""
    if not isinstance(value, dict | list):
        return
    if len(value) < _LONGEST and len(text := json.dumps(value, ensure_ascii=False)) <= _LONGEST:
        yield from (text, json.dumps(value, separators=(",", ":")))
        return
    for inner in [*(value.values() if isinstance(value, dict) else value)][:200]:
        yield from json_rows(inner)


def _parsed(source):
    with suppress(ValueError):  # some such files have comments
        return json.loads(source)


def statements(chooser, count, paths):
    lines = (line.strip() for source in _sources(chooser, paths) for line in source.split("\n"))
    whole = (line for line in lines if line.endswith((";", "{")) and len(line) <= _LONGEST)
    return _some(chooser, whole, count)


def from_files(chooser, count, python, data):
    """Each of the last two is a list of paths."""
    programs = _sources(chooser, python)
    kinds = {
        "Python, lines": [line for source in programs for line in python_lines(source)],
        "Python, functions": [own for source in programs for own in python_functions(source)],
        "JSON": [
            row
            for source in _sources(chooser, data)
            for row in _some(chooser, json_rows(_parsed(source)), count // 10)
        ],
    }
    return {kind: _some(chooser, rows, count) for kind, rows in kinds.items()}


def translations(chooser, count, catalogues):
    """The messages that are mostly in another script."""
    found = []
    for language in LANGUAGES:
        own = []
        for path in (path for path in catalogues if path.parts[-3] == language):
            with path.open("rb") as file:
                own += gettext.GNUTranslations(file)._catalog.values()
        own = [text for text in own if 2 * len(text.encode("ascii", "ignore")) < len(text)]
        found += _some(chooser, own, count // len(LANGUAGES))
    return found


def generated(chooser, count):
    pick, pictures = chooser.choice, _PICTURE.findall("".join(map(chr, range(0x1F300, 0x1FB00))))

    def drawn(characters, least, most, between=""):
        return between.join(chooser.choices(characters, k=chooser.randint(least, most)))

    def code():
        letters, digits = drawn(string.ascii_uppercase, 1, 3), drawn(string.digits, 2, 5)
        mixed = drawn(string.ascii_uppercase + string.digits, 5, 8)
        return pick(
            [mixed, letters + digits, f"{letters}-{digits}", drawn("0123456789abcdef", 7, 12)]
        )

    def domain():
        name = drawn(_BRANDS.split(), 1, 2, "-")
        old, new = pick(["l1", "o0", "e3", "aа", "oо", "i1", ("m", "rn"), ("l", "ll"), ("e", "")])
        return f"{name.replace(old, new, 1)}.{pick(_ENDINGS.split())}"

    def table():
        cells = [pick([code, measure, lambda: drawn(string.digits, 1, 3)])() for _ in range(5)]
        return pick([f"| {' | '.join(cells)} |", ",".join(cells), "\t".join(cells)])

    def measure():
        return drawn(string.digits, 1, 3) + pick(["", " "]) + pick(_UNITS.split())

    def emoji():
        return drawn(pick([sorted(FLAGS), pictures]), 1, 6, pick(["", " "]))

    def framed(make):
        return [pick(_FRAMES).format(make(), make()) for _ in range(count)]

    return {
        "Tables": [table() for _ in range(count)],
        "Product codes": framed(code),
        "Units": framed(measure),
        "Forged domains": framed(domain),
        "Masked words": framed(lambda: pick(_MASKED.split())),
        "Flags and emoji": framed(emoji),
    }


def every_kind(chooser, count):
    """The decoder's rules were developed on other files than these."""
    home, system = {name: Path(path) for name, path in sysconfig.get_paths().items()}, Path("/usr")
    found = from_files(chooser, count, home["stdlib"].glob("*.py"), system.rglob("*.json"))
    found["C, statements"] = statements(chooser, count, home["include"].rglob("*.h"))
    found["JavaScript, statements"] = statements(chooser, count, system.rglob("*.js"))
    catalogues = [*system.glob("share/locale/*/LC_MESSAGES/[f-z]*.mo")]
    found["Other scripts"] = translations(chooser, count, catalogues)
    return found | generated(chooser, count)
