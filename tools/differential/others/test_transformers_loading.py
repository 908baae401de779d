"""transformers' own tests of saving and loading, which it applies to each architecture, for two small ones."""

import sys
import unittest
from types import SimpleNamespace

import torch
import transformers

# The source release has the common tests, but not these two files, which the tests of loading don't use.
sys.modules["tests.exporters.test_export"] = SimpleNamespace(ExportTesterMixin=type("Export", (), {}))
sys.modules["tests.generation.test_utils"] = SimpleNamespace(GenerationTesterMixin=type("Generation", (), {}))

from tests import test_modeling_common as common  # noqa: E402

SIZES = {
    "vocab_size": 32,
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 16,
}


def tester(config_class):
    def prepare():
        return config_class(**SIZES), {"input_ids": torch.arange(8).view(2, 4)}

    return SimpleNamespace(prepare_config_and_inputs_for_common=prepare, is_training=False, **SIZES)


class TestBert(common.ModelTesterMixin, unittest.TestCase):
    all_model_classes = (transformers.BertForMaskedLM, transformers.BertForSequenceClassification)
    model_tester = tester(transformers.BertConfig)


class TestLlama(common.ModelTesterMixin, unittest.TestCase):
    all_model_classes = (transformers.LlamaModel, transformers.LlamaForCausalLM)
    model_tester = tester(transformers.LlamaConfig)
