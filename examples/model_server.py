"""A threaded HTTP server for a compiled language model, which loads another model while it serves.

    python examples/model_server.py distilbert/distilgpt2 HuggingFaceTB/SmolLM2-135M-Instruct
    curl -d 'The capital of France is' localhost:8000/next      # the likeliest next token
    curl -d 1 localhost:8000/load                               # switch to the second model
    curl localhost:8000/ready                                   # is no compile pending?

No request waits for a compile: a model answers eagerly until its compile in the background is done.
It needs transformers.
"""

import argparse
import json
import weakref
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import torchfix_fx

WIDTH = 32  # Every request is padded to this, so that each model compiles once.


def compile_alone(model, backend):
    def logits_of(tokens):
        return model(tokens, use_cache=False).logits, torch.compiler.is_dynamo_compiling()

    # Dynamo keeps its graphs, and its count of them, on the code. So each model has its own, which go when it does.
    logits_of.__code__ = logits_of.__code__.replace()
    weakref.finalize(model, torch._dynamo.reset_code, logits_of.__code__).atexit = False
    return torchfix_fx.compile_in_background(logits_of, backend=backend, dynamic=False)


class Served:
    def __init__(self, name, backend):
        self.name, self.tokenizer = name, AutoTokenizer.from_pretrained(name)
        # A load in another dtype would change torch's default under the requests that are running.
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
        self.compiled = compile_alone(model, backend)
        self.answer("a")  # This asks for the compile, and doesn't wait for it.

    @torch.no_grad()
    def answer(self, text):
        tokens = self.tokenizer(text).input_ids[-WIDTH:]
        logits, was_compiled = self.compiled(torch.tensor([tokens + [0] * (WIDTH - len(tokens))]))
        token = logits[0, len(tokens) - 1].argmax().item()
        return {"model": self.name, "next": self.tokenizer.decode([token]), "compiled": was_compiled}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, text = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        if self.path == "/next" and text:
            reply = server.live.answer(text)
        elif self.path == "/load" and text in server.models:
            server.live = Served(server.models[text], server.backend)
            reply = {"model": server.models[text]}
        else:
            self.send_error(400, "POST some text to /next, or a model's number to /load")
            return
        self.send_json(200, reply)

    def do_GET(self):
        if self.path == "/ready":
            is_ready = torchfix_fx.wait_for_compiles(timeout=0)
            self.send_json(200 if is_ready else 503, {"ready": is_ready})
        else:
            self.send_error(404)

    def send_json(self, status, reply):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "models", nargs="+", help="names on a model hub, or folders; the first is served first"
    )
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--backend", default="inductor")
    options = parser.parse_args()
    with ThreadingHTTPServer(("127.0.0.1", options.port), Handler) as server:
        server.models = {str(number): name for number, name in enumerate(options.models)}
        server.backend, server.live = options.backend, Served(options.models[0], options.backend)
        print(f"serving on port {server.server_port}", flush=True)
        server.serve_forever()


if __name__ == "__main__":
    main()
