"""Every family is loaded, asked from a file and served, with torch and transformers blocked."""

import json

import numpy
import pytest
import torch
import transformers

import imkern
from imkern.on_transformers.spelling import with_spelling
from imkern.runtime.folders.tokenizer_classes import DEFAULT_CLASSES
from tests.judging import run_python
from tests.support import SERVED_FAMILIES, command, tiny_model, write_rows
from tests.text.test_tokenizer import DECODER
from tests.text.tiny_tokenizers import CORPUS, KINDS, tiny

TEXTS = [*CORPUS, "g00d f1lm", " Ａ\tﬁne\N{ZERO WIDTH SPACE} 😀 ", "the film " * 200]
LENGTH = 100
SCRIPT = """
import contextlib, io, json, sys, threading, urllib.request
sys.modules.update(dict.fromkeys(("torch", "transformers", "sentence_transformers")))
import imkern, imkern.cli
from imkern.runtime.serving import server

def ask(app, site, reserved, ready, hangups):  # in the place of the wait for a signal
    running = server.uvicorn.Server(server.configured(app))
    reserved.listen()
    (thread := threading.Thread(target=running.run, args=([reserved],))).start()
    url, body = f"http://127.0.0.1:{reserved.getsockname()[1]}/predict", {"raw_scores": True}
    body = json.dumps(body | {"inputs": [[text] for text in texts]}).encode()
    found[-1]["served"] = json.load(urllib.request.urlopen(url, body))
    running.force_exit = running.should_exit = True
    thread.join()

rows, *folders = sys.argv[1:]
server.run, texts, found = ask, [json.loads(line)["text"] for line in open(rows)], []
for folder in folders:
    model = imkern.load(folder)
    tokens = model._model.encoder.tokens([(text,) for text in texts])
    found.append({"ids": [ids for ids, _ in tokens], "logits": model.logits(texts).tolist()})
    with contextlib.redirect_stdout(io.StringIO()) as out:
        assert imkern.cli.main(["predict", folder, rows, "--json"]) == 0
    assert json.loads(out.getvalue())["predictions"] == model.predict(texts)
    assert imkern.cli.main(["serve", folder, "--port", "0"]) == 0
print(json.dumps(found))
"""


@pytest.mark.usefixtures("without_a_gpu")
def test_every_family_gives_transformers_tokens_and_answers(tmp_path, capsys):
    cases = {}
    for family in SERVED_FAMILIES:
        tokenizer = tiny(
            next(k for k in KINDS if type(tiny(k)).__name__ == DEFAULT_CLASSES[family])
        )
        tokenizer.model_max_length = LENGTH
        sizes = {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id}
        model = tiny_model(family, "AutoModelForSequenceClassification", torch.float32, **sizes)
        cases[family] = model, tokenizer
    cases["hardened"] = cases["roberta"][0], with_spelling(cases["roberta"][1], DECODER)
    for name, saved in cases.items():
        for part in saved:
            part.save_pretrained(tmp_path / name)
    wrong = int(imkern.load(tmp_path / "hardened").logits(TEXTS[0]).argmin())
    mistake = write_rows(tmp_path / "mistake.jsonl", [{"text": TEXTS[0], "label": wrong}])
    out = "--out", tmp_path / "repaired"
    assert command(capsys, "repair", tmp_path / "hardened", "--repair", mistake, *out)[0] == 0
    cases["repaired"] = imkern.from_pretrained(tmp_path / "repaired"), cases["hardened"][1]

    rows = write_rows(tmp_path / "rows.jsonl", [{"text": text} for text in TEXTS])
    found = json.loads(run_python("-c", SCRIPT, rows, *(tmp_path / name for name in cases)))
    for (name, (model, tokenizer)), ours in zip(cases.items(), found, strict=True):
        if name in SERVED_FAMILIES:
            tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / name)
        assert ours["ids"] == tokenizer(TEXTS, truncation=True).input_ids, name
        batches = (tokenizer(text, truncation=True, return_tensors="pt") for text in TEXTS)
        expected = torch.cat([model(**batch).logits for batch in batches]).detach()
        numpy.testing.assert_allclose(ours["logits"], expected, atol=1e-5, err_msg=name)
        served = [{said["label"]: said["score"] for said in text} for text in ours["served"]]
        assert [[text["LABEL_0"], text["LABEL_1"]] for text in served] == ours["logits"]
