"""Real models, tokenizers and pipelines that many requests share, and what a watched run says about them."""

import importlib.util
import json
from pathlib import Path

import pytest

PROGRAMS = Path(__file__).with_name("programs")
pytestmark = pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ("transformers", "peft", "diffusers"))),
    reason="needs the libraries",
)


def test_eight_threads_get_the_serial_answers(python):
    result = python((PROGRAMS / "shared_by_eight.py").read_text(), TORCHFIX_FX_ENABLE="shared-models")
    outcome = json.loads(result.stdout)
    if outcome["distilgpt2"] is None:
        assert outcome["stable diffusion"]["wrong"] == 0
        pytest.skip("distilgpt2 can't be downloaded")
    for served in outcome.values():
        assert served["wrong"] == 0 and served["most at once"] == 8


@pytest.mark.parametrize("enabled", ["", "shared-models"])
def test_overlapping_calls_are_reported_unless_they_are_kept_apart(enabled, python):
    result = python((PROGRAMS / "shared_and_watched.py").read_text(), TORCHFIX_FX_ENABLE=enabled)
    cured = {
        "other adapter names": ["shared-adapters"],
        "a call beside a disabled block": ["shared-adapters"],
        "other tokenizer options": ["shared-tokenizer"],
        "one pipeline": ["shared-pipeline"],
        "one scheduler": ["shared-pipeline"],
    }
    assert json.loads(result.stdout) == {
        "a switch during a call": ["adapter-switched"],
        "a switch before a call": ["adapter-switched"],
        **({} if enabled else cured),
    }
