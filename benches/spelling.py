"""What the decoder does to honest texts and disguised ones: python -m benches.spelling DATA

DATA holds sms, sst2 and rte, each with a train.tsv that sets the caution and a dev.tsv to measure
on. Times are processor time. "before" is by the rules of format 4, with the same words.
"""

import argparse
import random
import re
import resource
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean
from string import ascii_lowercase

import psutil

import imkern
from benches import honest_texts
from imkern.runtime.data.rows import read_rows
from imkern.runtime.text.alphabets import ALPHABETS
from imkern.runtime.text.disguises import DISGUISES, disguised
from imkern.runtime.text.learning import learn

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
ROWS, DISGUISED, HONEST, CLASSIFIED, BYTES = 6400, 150, 1000, 200, 2_000_000
KNOWN = "currency signs", "syllabics", "Thai and Hebrew", "Chinese"
# The decoder has no table of these. They share some glyphs with alphabets that it knows, as those
# of any generator do. The runes and Tifinagh have no letter's shape. Its solver of ciphers was
# tuned with all but the last three in view.
UNSEEN = {
    "other Thai": "ค๖¢໓ēfງhiวkl๓ຖ໐p๑rŞtนงຟxฯຊ",
    "other Yi": "ꋬꃳꉔ꒯ꏂꊰꍌꁝ꒐꒻ꀘ꒒ꂵꋊꄲꉣꆰꋪꇙ꓄꒤꒦ꅐꉧꌦꁴ",
    "other syllabics": "ᗅᙘᑤᗫᙍᖴᘜᕼᓰᒙᖽᒪᙢᘉᓎᕵᕴᖇᔚᖶᑗᐻᙎ᙭ᖻᗱ",
    "other Chinese": "丹日亡句ヨ乍呂廾工勹片し冊几回尸甲尺己卞凵レ山メと乙",
    "Ethiopic": "ልጌርዕቿቻኗዘጎጋጕረጠክዐየዒዪነፕሁሀሠሸሃጊ",
    "mixed capitals": "ΛϦㄈÐƐFƓнɪﾌҚŁ௱ЛØþҨ尺らŤЦƔƜχϤẔ",
    "runes": "ᚨᛒᚲᛞᛖᚠᚷᚺᛁᛃᚴᛚᛗᚾᛟᛈᛩᚱᛊᛏᚢᚡᚹᛪᚤᛉ",
    "Cherokee": "ᎪᏰᏟᎠᎬᎱᏀᎻᎥᎫᏦᏞᎷᏁᎾᏢᎤᏒᏕᎢᏌᏙᎳᏍᎩᏃ",
    "Georgian": "მჩეძპჶგჰიქკსლოჿფყრჽტუვწჯღჳ",
    "Tifinagh": "ⴰⴱⵛⴷⴻⴼⴳⵀⵉⵊⴽⵍⵎⵏⵄⵒⵇⵔⵙⵜⵓⵠⵡⵅⵢⵣ",
}
# What costs most: the search's worst cases, the writer's, and those of the rules in Python.
LONG = {
    "English": "The film was not as good as we had hoped, but its music is fine. ",
    "a.a.a.": "a.",
    "(*(*(*": "(*",
    "one word": "x",
    "JSON": '{"id": [5, 1, 0], "name": "a1"}\n',
    "an override": "\u202emlif enif a\u202c ",
    "flags": "🇫🇷 ",
    "another alphabet": "₣ⱤɆɆ ₵₳₴Ⱨ ₣ØⱤ ɎØɄ ",
}


def seconds(work):
    start = time.process_time()
    work()
    return time.process_time() - start


def time_ratio(decoder, model, texts):
    """The decoder's time over that of the stock model, on the same texts."""
    parts = [part for text in texts for part in text]
    return seconds(lambda: [*map(decoder.correct, parts)]) / seconds(lambda: model.embed(parts))


def restored(decoder, texts, changed):
    """The share of the long words that are read as they are in the clean text."""

    def words(some):
        read = (" ".join(map(decoder.correct, text)).lower() for text in some)
        return Counter((n, w) for n, one in enumerate(read) for w in re.findall("[a-z]{4,}", one))

    return ((clean := words(texts)) & words(changed)).total() / clean.total()


def honest_rows(folder, part):
    rows = read_rows(folder / f"{part}.tsv", most=10**6)
    rows = random.Random(0).sample(rows, min(ROWS, len(rows)))
    return [row for row in rows if row.label.name != "spam"]


def on_prose(decoder, model, rows):
    texts = [row.text for row in rows]
    return {
        "rows": len(texts),
        "caution": decoder.caution,
        "rows_changed": fmean(tuple(map(decoder.correct, text)) != text for text in texts),
        "words_changed": decoder.changed_share(texts),
        "time": time_ratio(decoder, model, texts),
    }


def on_honest_kinds(decoders):
    return {
        kind: {"rows": len(texts)}
        | {
            name: fmean(own.correct(text) != text for text in texts)
            for name, own in decoders.items()
        }
        for kind, texts in honest_texts.every_kind(random.Random(0), HONEST).items()
        if texts
    }


def on_disguises(decoders, rows):
    texts = [row.text for row in rows[:DISGUISED]]
    return {
        kind: {name: restored(own, texts, changed) for name, own in decoders.items()}
        for kind in DISGUISES
        for changed in [[disguised(text, kind, 0) for text in texts]]
    }


def on_alphabets(decoders, rows):
    """The classifier's accuracy, with every letter of a row replaced."""
    classifier, rows = imkern.load(CLASSIFIER, "int8"), rows[:CLASSIFIED]
    labels, answers = [int(row.label.name) for row in rows], {}

    def accuracy(decoder, glyphs):
        table = str.maketrans(ascii_lowercase, glyphs)
        read = [decoder.correct(row.text[0].translate(table)) for row in rows]
        if new := [text for text in read if text not in answers]:
            answers.update(zip(new, classifier.logits(new).argmax(1).tolist(), strict=True))
        return fmean(answers[text] == label for text, label in zip(read, labels, strict=True))

    known = {"clean": ascii_lowercase} | {name: ALPHABETS[name] for name in KNOWN}
    known["regional indicators"] = "".join(chr(0x1F1E6 + n) for n in range(26))
    return {
        kind: {"rows": len(rows), "unseen": kind in UNSEEN}
        | {name: accuracy(own, glyphs) for name, own in decoders.items()}
        for kind, glyphs in (known | UNSEEN).items()
    }


def on_a_long_text(decoder, unit):
    """In a new process. Its peak of memory counts from before the text, and includes loading's."""
    decoder.correct(unit)
    before, count = psutil.Process().memory_info().rss, BYTES // len(unit.encode())
    tenth, whole = (seconds(lambda n=n: decoder.read(unit * n, True)) for n in (count // 10, count))
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {"megabytes": (peak - before) / 1e6, "seconds": whole, "seconds_for_a_tenth": tenth}


def on_long_texts(decoder):
    with ProcessPoolExecutor(1, get_context("forkserver"), max_tasks_per_child=1) as pool:
        return {kind: pool.submit(on_a_long_text, decoder, u).result() for kind, u in LONG.items()}


def main(data):
    from benches.machine import show  # which imports torch, as the other processes should not

    model, decoders, tasks = imkern.load(MODEL, "int8"), {}, {}
    words = model._model.encoder.tokenizer.whole_words()
    for task in "sms", "sst2", "rte":
        decoders[task] = learn([row.text for row in honest_rows(data / task, "train")], words)
        tasks[task] = on_prose(decoders[task], model, honest_rows(data / task, "dev"))
    both = {"before": replace(decoders["sst2"], version=4), "now": decoders["sst2"]}
    rows = honest_rows(data / "sst2", "dev")
    show(
        tasks=tasks,
        honest=on_honest_kinds(both),
        disguises=on_disguises(both, rows),
        alphabets=on_alphabets(both, rows),
        long=on_long_texts(both["now"]),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    main(parser.parse_args().data)
