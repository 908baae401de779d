import http.client
import json
import os
import re
import subprocess
import sys
import threading
from contextlib import closing
from pathlib import Path

import pytest
import torch

from torchfix_fx.check.harness import Task

EXAMPLES = Path(__file__).parents[2] / "examples"
DRAFTERS = EXAMPLES / "threaded_drafters.py"
PROMPTS = ("a b c", "the capital of France is", "c c a b a")


def test_drafters_run_with_the_core_patches(python):
    assert "import torchfix" not in DRAFTERS.read_text()
    assert "ok on torch" in python(DRAFTERS.read_text(), TORCHFIX_FX_ONLY="core").stdout


def test_drafters_show_what_was_prevented(command):
    done = command("run", DRAFTERS)
    assert "ok on torch" in done.stdout and "races prevented:" in done.stderr


def test_drafters_fail_on_stock_torch_and_the_tracing_thread_is_named(command):
    done = command("run", "--stock", DRAFTERS, status=1)
    assert "FAILED" in done.stdout
    # Which race strikes first varies. test_run.py forces one, and checks the very line.
    tracer = r"(while drafter-\d was tracing.*|The last was on drafter-\d) \(\S+drafters.py:\d+\)"
    assert re.search(tracer, done.stderr)


@pytest.fixture
def models(tmp_path):
    """Two tiny ones, unless TEST_MODELS names two real ones."""
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    if "TEST_MODELS" in os.environ:
        return os.environ["TEST_MODELS"].split(",")
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({chr(97 + n): n for n in range(26)}, unk_token="z")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    size = {"vocab_size": 26, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    folders = [str(tmp_path / kind) for kind in ("gpt_neox", "llama")]
    for folder in folders:
        config = transformers.AutoConfig.for_model(
            Path(folder).name, **size, intermediate_size=16, initializer_range=1.0
        )
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return folders


def eager_answers(name):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
        AutoTokenizer.from_pretrained(name),
    )
    tokens = (model(torch.tensor([tokenizer(text).input_ids])).logits[0, -1].argmax() for text in PROMPTS)
    return {text: tokenizer.decode([token]) for text, token in zip(PROMPTS, tokens, strict=True)}


def test_server_loads_a_second_model_under_load(models, eventually):
    def post(path, text, method="POST"):
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=200)) as connection:
            connection.request(method, path, text)
            return json.load(connection.getresponse())

    def client(text):
        replies = []
        while not loaded.wait(0.05):
            replies.append(post("/next", text))
        return [*replies, post("/next", text)]

    expected, loaded = {name: eager_answers(name) for name in models}, threading.Event()
    arguments = [sys.executable, EXAMPLES / "model_server.py", *models, "--port=0", "--backend=aot_eager"]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:
        try:
            port = int(Task(server.stdout.readline).result(300).split()[-1])
            clients = {text: Task(client, text) for text in PROMPTS}
            assert post("/load", "1") == {"model": models[1]}
            eventually(lambda: post("/ready", None, "GET")["ready"], seconds=300)
            loaded.set()
            for text, task in clients.items():
                replies = task.result(200)
                assert {each["model"] for each in replies} == set(models)
                assert all(each["next"] == expected[each["model"]][text] for each in replies)
                assert replies[-1]["compiled"]
        finally:
            loaded.set()
            server.kill()
