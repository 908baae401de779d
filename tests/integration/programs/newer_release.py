"""Prints status() on a release that is made to look newer than the tested one.

    newer_release.py FINGERPRINTS PACKAGE [MODULE OLD_TEXT NEW_TEXT]

MODULE is loaded from a copy of its file, with that one change.
"""

import importlib
import importlib.machinery
import importlib.util
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import torchfix_fx


class ChangingFinder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if [name] != change[:1]:
            return None
        text = Path(importlib.machinery.PathFinder.find_spec(name, path).origin).read_text()
        assert change[1] in text
        Path("changed.py").write_text(text.replace(*change[1:]))
        return importlib.util.spec_from_file_location(name, Path("changed.py").resolve())


table, package, *change = sys.argv[1:]
tested = dict.fromkeys(
    ("Python", "torch", "transformers", "diffusers", "accelerate", "peft", "triton"), "99.0"
)
tested[package] = "0.1"
record = SimpleNamespace(TESTED=tested, FINGERPRINTS=json.loads(Path(table).read_text()))
sys.modules["torchfix_fx.patches.fingerprints"] = record
sys.meta_path.insert(0, ChangingFinder)
sys.dont_write_bytecode = True

torch = importlib.import_module("torch")


class Model(torch.nn.Linear):
    def forward(self, x):
        importlib.import_module("torch._dynamo")  # Patches that stand down now take others with them.
        return super().forward(x)


model, x = Model(2, 2), torch.ones(2)
assert torch.equal(torch.fx.symbolic_trace(model)(x), model(x))
assert torch.equal(torch.compile(lambda x: x.sin(), backend="aot_eager", fullgraph=True)(x), x.sin())
for module in change[:1]:
    importlib.import_module(module)
try:
    torchfix_fx.apply(strict=True)
    is_refused = False
except torchfix_fx.PatchError:
    is_refused = True
print(json.dumps({**torchfix_fx.status(), "is_refused": is_refused}))
