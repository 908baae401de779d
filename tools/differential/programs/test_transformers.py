"""Other people's programs: tiny configurations of transformers' architectures, loaded, compiled and exported."""

import pytest
import torch

transformers = pytest.importorskip("transformers")

SIZE = {
    "vocab_size": 64,
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "pad_token_id": 0,
}
GROUPED = {"intermediate_size": 32, "num_key_value_heads": 1, "head_dim": 16}
ARCHITECTURES = {
    "bert": {"intermediate_size": 32},
    "roberta": {"intermediate_size": 32},
    "distilbert": {"hidden_dim": 32},
    "albert": {"intermediate_size": 32, "embedding_size": 16},
    "gpt2": {},
    "gpt_neox": {"intermediate_size": 32},
    "opt": {"ffn_dim": 32, "word_embed_proj_dim": 32},
    "bloom": {},
    "llama": GROUPED,
    "mistral": GROUPED,
    "qwen2": GROUPED,
    "gemma": GROUPED,
}


class Encoder(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids):
        return self.model(input_ids=ids).last_hidden_state


@pytest.mark.parametrize("capture", ["compiled", "exported"])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_architecture(name, capture, tmp_path, record_property):
    torch._dynamo.reset()
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **SIZE, **ARCHITECTURES[name], use_cache=False)
    transformers.AutoModel.from_config(config).save_pretrained(tmp_path)
    model, ids = Encoder(transformers.AutoModel.from_pretrained(tmp_path)), torch.arange(3, 11)[None]
    if capture == "compiled":
        captured = torch.compile(model, backend="aot_eager")
    else:
        captured = torch.export.export(model, (ids,), strict=False).module()
    torch.testing.assert_close(captured(ids), model(ids))
    record_property("observed", [model(ids).sum().item(), torch.rand(1).item()])
