"""Looks up the module that MODULE names, without importing it, and checks that its spec is an ordinary one."""

import os
import pickle
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import find_spec

name = os.environ["MODULE"]
spec = find_spec(name)
assert name not in sys.modules

assert type(spec) is ModuleSpec, type(spec).__mro__
assert type(spec.loader) is SourceFileLoader, spec.loader
assert spec == find_spec(name)
assert pickle.loads(pickle.dumps(spec)) == spec
