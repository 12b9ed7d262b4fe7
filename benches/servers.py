"""The servers that benches/serving.py measures. Each prints its address as `imkern serve` does.

python -m benches.servers bare
python -m benches.servers stand-in WIDTH SECONDS_FOR_A_TOKEN MODEL [options of imkern serve]
"""

import json
import socket
import sys
import time

import numpy
import uvicorn
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

import imkern.cli
from imkern.runtime.engine.request import MAX_TEXTS
from imkern.runtime.predict.runner import PlanRunner


def bare():
    """A route that reads a body, and answers with a constant."""

    async def route(request):
        await request.body()
        return Response(b"[]", media_type="application/json")

    app = Starlette(routes=[Route("/invocations", route, methods=["POST"])])
    with socket.create_server(("127.0.0.1", 0)) as listening:
        print(json.dumps({"url": f"http://127.0.0.1:{listening.getsockname()[1]}"}), flush=True)
        config = uvicorn.Config(app, log_level="warning", access_log=False, timeout_keep_alive=600)
        uvicorn.Server(config).run([listening])


def stand_in(width, seconds_for_a_token, *words):
    """`imkern serve`, with a model that takes no processor time."""
    rows = numpy.random.default_rng(0).standard_normal((MAX_TEXTS, int(width)), numpy.float32)
    pause = float(seconds_for_a_token)

    def answer(runner, request):
        if pause:
            time.sleep(pause * len(request.ids))
        return rows[: len(request.offsets) - 1]

    PlanRunner.__call__ = answer
    return imkern.cli.main(["serve", *words])


if __name__ == "__main__":
    sys.exit({"bare": bare, "stand-in": stand_in}[sys.argv[1]](*sys.argv[2:]))
