"""Imports parts of torch behind a finder that asks the other finders. Prints each step that it is part of."""

import importlib
import sys

WATCHED = ("torch", "torch._functorch.config", "torch.distributed.launcher")


class AnnouncingLoader:
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def exec_module(self, module):
        self.inner.exec_module(module)
        print("loaded", module.__name__)


class DelegatingFinder:
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        if name not in WATCHED:
            return None
        print("asked", name)
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not cls)
        spec = next(filter(None, specs))
        spec.loader = AnnouncingLoader(spec.loader)
        return spec


sys.meta_path.insert(0, DelegatingFinder)
for name in WATCHED:
    importlib.import_module(name)
