"""Runs the hot-swap recipe, taken from docs/serving.md itself, beside requests."""

import json
import re
from pathlib import Path

PAGE = (Path(__file__).parents[2] / "docs" / "serving.md").read_text()
RECIPE = next(block for block in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL) if "def swap(" in block)
SERVER = """
import json, sys, threading, types
from concurrent.futures import ThreadPoolExecutor

class Model(torch.nn.Embedding):
    def forward(self, tokens):
        return super().forward(tokens), self.weight[0], torch.compiler.is_dynamo_compiling()

def serve():
    answers = []
    while not stop.wait(0.01):
        with torch.no_grad():
            found, expected, was_compiled = server.live(tokens=TOKENS)
        answers.append(was_compiled and torch.equal(found[0], expected))
    return answers

def backend(graph, inputs):
    graphs.add(graph)
    compiles.append(None)
    return graph.forward

def load(version):
    model = Model(100 + version, 4)
    models.add(model)
    swap(server, model, [{"tokens": TOKENS}], backend=backend)
    alive.append((len(models), len(graphs)))
    blocks.append(sys.getallocatedblocks())

TOKENS, server, stop = torch.zeros(2, dtype=torch.long), types.SimpleNamespace(), threading.Event()
models, graphs, compiles, alive, blocks = weakref.WeakSet(), weakref.WeakSet(), [], [], []
load(0)
with ThreadPoolExecutor(1) as pool:
    requests = pool.submit(serve)
    try:
        for version in range(1, 101):
            load(version)
    finally:
        stop.set()
growth = blocks[-1] / blocks[10]
print(json.dumps([len(compiles), requests.result(60), [max(each) for each in zip(*alive)], growth]))
"""


def test_a_hundred_swaps_stay_compiled_and_free_the_old_models(python):
    compiles, answers, (models, graphs), growth = json.loads(python(RECIPE + SERVER, seconds=600).stdout)
    assert compiles == 101 and answers and all(answers)
    assert models <= 3 and graphs <= 3
    assert growth < 1.05
