"""A server in a thread, on a port of its own, and a caller for it."""

import json
import threading
import time
from contextlib import closing, contextmanager
from functools import partial
from http.client import HTTPConnection

import pytest
import torch
import uvicorn
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import imkern
from imkern.runtime.folders.folder import Folder
from imkern.runtime.serving import server
from imkern.runtime.serving.app import make_app
from imkern.runtime.serving.limits import Limits
from imkern.runtime.serving.site import Site
from tests.support import save, tiny_model

CPU = "cpu"


class Caller:
    def __init__(self, port, service=None):
        self.port, self.service, self.url = port, service, f"http://127.0.0.1:{port}"

    def send(self, path, body=None, **headers):
        connection = HTTPConnection("127.0.0.1", self.port, timeout=60)
        data = json.dumps(body).encode() if isinstance(body, dict | list) else body
        connection.request("GET" if body is None else "POST", path, data, headers)
        return connection

    def __call__(self, path, body=None, **headers):
        return self.answer(self.send(path, body, **headers))

    @staticmethod
    def answer(connection):
        with closing(connection):
            response = connection.getresponse()
            data = response.read().decode()
        is_json = response.getheader("content-type") == "application/json"
        return response.status, json.loads(data) if is_json else data

    def headers(self, path, body=None, **headers):
        with closing(self.send(path, body, **headers)) as connection:
            return dict(connection.getresponse().headers)

    def ok(self, path, **body):
        status, content = self(path, body or None)
        assert status == 200, content
        return content

    def metric(self, name):
        lines = (line.rpartition(" ") for line in self.ok("/metrics").splitlines())
        return float({key: value for key, _, value in lines}.get(name, 0))

    def wait_for(self, name, value):
        deadline = time.monotonic() + 30
        while self.metric(name) != value:
            assert time.monotonic() < deadline, name
            time.sleep(0.01)


@contextmanager
def serving(folder, key=None, limits=None, origins=(), **options):
    site = Site(partial(server.load, Folder.open(folder), CPU, limits or Limits(), **options))
    running = uvicorn.Server(server.configured(make_app(site, key, origins)))
    with closing(site), server.reserve("127.0.0.1", 0) as reserved:
        reserved.listen()
        (thread := threading.Thread(target=running.run, args=([reserved],))).start()
        try:
            yield Caller(reserved.getsockname()[1], site.current.service)
        finally:
            running.should_exit = True
            thread.join()


def embedder(folder, pooling, dense=False, **saving):
    encoder = modules.Transformer(save(tiny_model(dtype=torch.float32), folder / "encoder"))
    imkern.apply(encoder.auto_model, imkern.IMConfig.recipe())
    parts = [encoder, modules.Pooling(24, pooling, include_prompt=not dense)]
    parts += [modules.Dense(24, 10)] * dense
    whole = SentenceTransformer(modules=parts, prompts={"query": "the letter "}, device="cpu")
    whole.save(str(folder / "whole"), create_model_card=False, **saving)
    return whole, folder / "whole"


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def near(expected):
    return pytest.approx(expected.flatten().tolist(), abs=1e-5)
