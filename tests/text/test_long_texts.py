"""The decoder's work, memory and hold on the interpreter's lock, for any text."""

import random
import subprocess
import sys
import threading

import pytest

from imkern.runtime.text.disguises import DISGUISES, disguised
from tests.judging import ROOT
from tests.text.test_decoder import PIECES, SENTENCES, earlier, general

MOST_WORK = 3000  # steps for a character


@pytest.mark.parametrize("decoder", [general, earlier])
def test_no_run_takes_more_than_so_many_steps_a_character(decoder):
    chooser, pieces = random.Random(0), [*PIECES, *"(|!`₳קꍏ"]
    for _ in range(60):
        text = "".join(chooser.choices(pieces, k=chooser.randint(1, 4)))
        text *= 200 // len(text) + 1
        assert decoder().read(text).work <= MOST_WORK * len(text), ascii(text[:20])


@pytest.mark.parametrize("unit", ["ax@.", "x", "1", "terible ", "₣ⱤɆɆ ₵₳₴Ⱨ "], ids=ascii)
def test_the_work_grows_as_the_text_does(unit):
    short, long = (general().read(unit * (size // len(unit))).work for size in (12_000, 48_000))
    assert long <= 4.5 * short


@pytest.mark.parametrize("unit", ["a.", "(*"])
def test_a_run_gets_few_steps_and_the_words_after_it_are_still_read(unit):
    text = f"{unit * 2000} zq t.e.r.r.i.b.l.e m.o.v.i.e"
    reading = general().read(text)
    assert 3 * reading.work < earlier().read(text).work
    assert reading.text.endswith(" terrible movie")


@pytest.mark.parametrize("kind", ["spaced letters", "joined words", "Unicode tags"])
def test_no_word_is_lost_where_two_windows_meet(kind):
    clean = "this terrible movie wasted three whole hours today. "
    hidden = disguised((clean,), kind, 0)[0]
    reading = general().read(hidden * 400, with_spans=True)
    assert reading.text == clean * 400
    assert (reading.starts[:: len(clean)] == range(0, 400 * len(hidden), len(hidden))).all()


def test_a_long_text_is_read_as_its_parts_are():
    parts = [disguised(SENTENCES[n], kind, 0)[0] for n, kind in enumerate(sorted(DISGUISES))]
    once = general().correct(text := " ".join([*parts, "So that was it. "]))
    assert general().correct(text * 12).count(once[100:-100]) == 12


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_the_memory_is_that_of_a_window():
    """Without windows, these texts take over a hundred megabytes each."""
    script = """
from pathlib import Path
from imkern.runtime.text.decoder import Decoder

def peak():
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])

decoder = Decoder({"40": "a aa act at cat"}, {}, version=4)
decoder.correct("a")
before = peak()
for text in "a." * 20_000, "the dog " * 150_000:
    decoder.read(text, with_spans=True)
print(peak() - before)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=ROOT)
    assert int(done.stdout or done.stderr) < 60_000


@pytest.mark.parametrize("decoder", [general, earlier])
def test_another_thread_runs_meanwhile(decoder):
    """No thread is made to yield here, so the other one runs only if the search lets it."""
    own, go, ran, interval = decoder(), threading.Event(), [], sys.getswitchinterval()
    own.correct("a.")
    other = threading.Thread(target=lambda: ran.append(go.wait()))
    other.start()
    sys.setswitchinterval(1000)
    try:
        go.set()
        assert any(own.correct("a." * 500) and ran for _ in range(200))
    finally:
        sys.setswitchinterval(interval)
        other.join()
