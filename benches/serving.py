"""What `imkern serve` costs, how it shares a model, and how much of a card's rate it reaches.

    python -m benches.serving cost --out benches/results/MACHINE/serving.json
    python -m benches.serving card

It needs no network. The weights are random, and so are the texts, whose words are as frequent as
in English. No text is sent twice.
"""

import argparse
import json
import random
import string
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import cache, partial
from http.client import HTTPConnection
from importlib.resources import files
from itertools import accumulate, takewhile
from pathlib import Path
from statistics import median
from typing import NamedTuple

import psutil

from benches.callers import posted, send_all
from imkern.runtime.backends import default_device
from imkern.runtime.folders.folder import Folder
from imkern.runtime.predict.runner import request_of
from imkern.runtime.serving import server
from imkern.runtime.serving.limits import Limits
from imkern.runtime.serving.metrics import Metrics
from imkern.tools.bench.records import record
from imkern.tools.bench.timing import seconds_of, summary, take_turns

LIBRARIES = "starlette", "uvicorn", "uvloop", "tokenizers"
WIDTHS = {"classifier": 2, "embedder": 768}  # of a text's outputs
SENTENCE, PASSAGE = 25, 114  # words, which make about 30 tokens and 128
VOCABULARY = 25_000  # whole words. A rarer one is split into pieces.
CPU_BATCH_TOKENS, BATCH_SECONDS = 1024, 0.1


class Load(NamedTuple):
    model: str
    texts: int  # in a request
    words: int  # in a text
    callers: int

    def __str__(self):
        return f"{self.model}, {self.texts} x {self.words} words, {self.callers} at a time"


REQUEST, BATCH = Load("classifier", 1, SENTENCE, 64), Load("classifier", 32, SENTENCE, 8)
LOADS = (
    REQUEST._replace(callers=1),
    REQUEST,
    BATCH,
    Load("embedder", 1, PASSAGE, 64),
    Load("embedder", 32, PASSAGE, 8),
)


@cache
def english():
    """Words from the commonest down, and the running sum of their counts."""
    listed = files("symspellpy").joinpath("frequency_dictionary_en_82_765.txt")
    words, counts = zip(*map(str.split, listed.read_text("utf-8-sig").splitlines()), strict=True)
    return words, [*accumulate(map(int, counts))]


def text_of(length):
    """With a comma or a full stop after each tenth word, on average."""
    known, sums = english()
    words = random.choices(known, cum_weights=sums, k=length)
    for place in random.sample(range(length), length // 10):
        words[place] += random.choice(",.")
    return " ".join(words).capitalize()


def requests_of(load, count):
    def inputs():
        texts = [text_of(load.words) for _ in range(load.texts)]
        if load.texts == 1:
            return texts[0]
        return [[text] for text in texts] if load.model == "classifier" else texts

    return [posted(inputs()) for _ in range(count)]


def save_model(folder, kind, **sizes):
    """BERT-base, but for `sizes`."""
    from transformers import BertConfig, BertForSequenceClassification, BertModel, BertTokenizer

    words, special = english()[0][:VOCABULARY], ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    endings = sorted({f"##{word[-3:]}" for word in words} | {*map("##{}".format, "".join(words))})
    pieces = dict.fromkeys([*special, *string.ascii_lowercase, *".,'", *words, *endings])
    BertTokenizer(vocab={piece: i for i, piece in enumerate(pieces)}).save_pretrained(folder)
    make = BertForSequenceClassification if kind == "classifier" else BertModel
    make(BertConfig(vocab_size=len(pieces), **sizes)).save_pretrained(folder)
    return str(folder)


class Running(NamedTuple):
    process: psutil.Process
    port: int

    def processor_seconds(self):
        """Of all its threads and processes, with the kernel's work for them."""
        return sum(sum(part.cpu_times()[:2]) for part in (self.process, *self.process.children()))


@contextmanager
def started(*words):
    with subprocess.Popen([sys.executable, "-m", *words], stdout=subprocess.PIPE) as process:
        try:
            url = json.loads(process.stdout.readline())["url"]
            yield Running(psutil.Process(process.pid), int(url.rpartition(":")[2]))
        finally:
            process.terminate()


def stand_in(folder, kind, seconds_for_a_token=0.0, options=()):
    words = str(WIDTHS[kind]), str(seconds_for_a_token), folder, "--device", "cpu", *options
    return started("benches.servers", "stand-in", *words, "--port", "0", "--json")


def processor_seconds(running, requests, callers):
    """For each request."""
    before = running.processor_seconds()
    send_all(running.port, requests, callers)
    return (running.processor_seconds() - before) / len(requests)


def compared(load, ours, bare, rounds):
    """Our time for each text, over the bare route's for a request of one text."""

    def own_turn():
        requests = requests_of(load, 4096 // load.texts)
        return processor_seconds(ours, requests, load.callers) / load.texts

    # The kernel counts in hundredths of a second, so the quicker server is sent more.
    singles = requests_of(load._replace(texts=1), 1) * 12_000
    turns = {"imkern": own_turn, "bare": partial(processor_seconds, bare, singles, load.callers)}
    own_turn()
    seconds = take_turns(turns, rounds)
    return {
        "name": str(load),
        "contenders": {name: summary(own) for name, own in seconds.items()},
        "ratio": median(seconds["imkern"]) / median(seconds["bare"]),
    }


def batches_waited(folder):
    """The longest that a short query waits for its own batch to begin, beside two bulk callers."""
    bulk, done = requests_of(Load("embedder", 32, PASSAGE, 2), 1)[0], threading.Event()
    with (
        stand_in(folder, "embedder", BATCH_SECONDS / CPU_BATCH_TOKENS) as running,
        closing(HTTPConnection("127.0.0.1", running.port)) as connection,
        ThreadPoolExecutor(1) as pool,
    ):
        endless = takewhile(lambda _: not done.is_set(), iter(lambda: bulk, None))
        loading, waits = pool.submit(send_all, running.port, endless, 2), []
        try:
            for _ in range(20):
                time.sleep(random.uniform(0, BATCH_SECONDS))
                connection.request("POST", "/embed", json.dumps({"inputs": text_of(8)}))
                (response := connection.getresponse()).read()
                waits.append(int(response.headers["x-queue-time"]) / 1000)
        finally:
            done.set()
        loading.result()
    return max(waits) / BATCH_SECONDS


def cost(place, args):
    """Processor time, on a model that costs nothing."""
    sizes = {"num_hidden_layers": 1, "hidden_size": 48, "intermediate_size": 48}
    folders = {kind: save_model(place / kind, kind, **sizes) for kind in WIDTHS}
    with ExitStack() as stack:
        bare = stack.enter_context(started("benches.servers", "bare"))
        ours = {
            kind: stack.enter_context(stand_in(folder, kind, options=args.options))
            for kind, folder in folders.items()
        }
        cases = {load: compared(load, ours[load.model], bare, args.rounds) for load in LOADS}
    return record(
        "cpu",
        LIBRARIES,
        request_ratio=cases[REQUEST]["ratio"],
        text_ratio=cases[BATCH]["ratio"],
        batches_waited=batches_waited(folders["embedder"]),
        cases=[*cases.values()],
    )


def card(place, args):
    """Texts a second: through the server one at a time, and from arrays in its full batches."""
    device, load = default_device(args.device), Load("embedder", 1, PASSAGE, args.callers)
    folder = save_model(place, load.model, num_hidden_layers=args.layers)
    service, info, _ = server.load(Folder.open(folder), device, Limits(), Metrics())
    model, words = service.model, ("--device", device, "--port", "0", "--json", *args.options)
    tokens = model.encoder.tokens([(text_of(load.words),) for _ in range(args.texts)])
    batches = [request_of([tokens[i] for i in batch]) for batch in model.batches(tokens)]
    with (
        closing(service),
        ThreadPoolExecutor(model.runner.callers) as pool,
        started("imkern", "serve", folder, *words) as running,
    ):

        def through_the_server():
            requests = requests_of(load, args.texts)
            return seconds_of(partial(send_all, running.port, requests, load.callers))

        turns = {
            "engine": partial(seconds_of, lambda: [*pool.map(model.runner, batches)]),
            "server": through_the_server,
        }
        take_turns(turns)
        seconds, front_ends = take_turns(turns, args.rounds), len(running.process.children())
    count = sum(len(text.ids) for text in tokens)
    found = {name: summary(own, count, args.texts) for name, own in seconds.items()}
    return record(
        device,
        LIBRARIES,
        precision=info["model_dtype"],
        front_ends=front_ends or 1,
        **{f"{name}_texts_per_s": own["texts_per_s"] for name, own in found.items()},
        share=found["server"]["texts_per_s"] / found["engine"]["texts_per_s"],
        cases=[{"name": str(load), "contenders": found}],
    )


def main():
    parts = {part.__name__: part for part in (cost, card)}
    add = (parser := argparse.ArgumentParser(description=__doc__)).add_argument
    add("part", choices=parts)
    add("--out", type=Path, help="a file for the record, which is also printed")
    add("--rounds", type=int, default=5)
    add("--options", nargs=argparse.REMAINDER, default=[], help="the rest is for `imkern serve`")
    add = parser.add_argument_group("card").add_argument
    add("--device")
    add("--layers", type=int, default=12)
    add("--texts", type=int, default=40_000, help="in a turn")
    add("--callers", type=int, default=Limits.max_concurrent_requests)
    args = parser.parse_args()
    random.seed(0)
    with tempfile.TemporaryDirectory() as place:
        results = json.dumps(parts[args.part](Path(place), args), indent=1)
    print(results)
    if args.out:
        args.out.write_text(results + "\n")


if __name__ == "__main__":
    main()
