"""Which tests the differential run has, and where they come from."""

import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

from environments import ROOT, micromamba

PROGRAMS = ROOT / "tools" / "differential" / "programs"
WHOLE = [
    "programs/test_*.py",
    "dynamo/test_*.py",
    "export/test_*.py",
    "fx/test_*.py",
    "higher_order_ops/test_*.py",
    "test_fx.py",
    "test_proxy_tensor.py",
    "functorch/test_control_flow.py",
    "functorch/test_aotdispatch.py",
    "inductor/test_config.py",
    "inductor/test_custom_post_grad_passes.py",
    "inductor/test_smoke.py",
    "inductor/test_standalone_compile.py",
    "inductor/test_compiled_autograd.py",
]
# One test in so many, unless --all is given. Most of these repeat another file under other settings.
SAMPLED = {
    "dynamo/test_dynamic_shapes.py": 8,
    "export/test_export_legacy.py": 8,
    "export/test_export_nonstrict.py": 4,
    "export/test_export_training_ir_to_run_decomp.py": 16,
    "export/test_retraceability.py": 16,
    "export/test_serdes.py": 16,
    "export/test_cpp_serdes.py": 16,
    "export/test_sparse.py": 16,
    "functorch/test_control_flow.py": 3,
    "inductor/test_compiled_autograd.py": 16,
}
SLICE = [
    "programs/test_patches.py",
    "programs/test_functions.py",
    "dynamo/test_hooks.py",
    "dynamo/test_config.py",
    "dynamo/test_recompiles.py",
    "fx/test_lazy_*.py",
]
# Beside a busy thread each test takes longer, so that mode has these unless files are named.
BUSY = [
    *(
        f"dynamo/test_{name}.py"
        for name in ("functions", "misc", "modules", "higher_order_ops", "ctx_manager", "hooks")
    ),
    *(f"dynamo/test_{name}.py" for name in ("autograd_function", "decorators", "dicts", "export")),
    "export/test_export_nonstrict.py",
    "test_fx.py",
    "test_proxy_tensor.py",
]


class File(NamedTuple):
    name: str
    path: Path
    root: Path  # What it imports its helpers from.
    one_in: int = 1
    inductor: bool = False  # Otherwise aot_eager takes its place.
    names: str = ""  # A pattern for the names of the tests to run.


def fetch(folder):
    """Return the folder of torch 2.7.1's tests. No later conda-forge package carries them."""
    tests = folder / "tests"
    if not tests.exists():
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            prefix, packages = Path(scratch, "prefix"), Path(scratch, "packages")
            wanted = "pytorch=2.7.1=cpu_mkl_py311*"
            micromamba("create", "--no-deps", "--prefix", prefix, wanted, CONDA_PKGS_DIRS=str(packages))
            shutil.move(next(packages.rglob("info/test/test")), tests)
    return tests


def files(tests, patterns, everything):
    """The files that match, where "programs/*" stands for the project's own programs."""
    found = {}
    for pattern in patterns:
        root = PROGRAMS.parent if pattern.startswith("programs/") else tests
        matches = sorted(path for path in root.glob(pattern) if path.suffix == ".py")
        if not matches:
            raise SystemExit(f"no test file matches {pattern}")
        for path in matches:
            name = path.relative_to(root).as_posix()
            one_in = 1 if everything else SAMPLED.get(name, 1)
            inductor = everything or name.startswith("inductor/")
            found[name] = File(name, path, tests, one_in, inductor)
    return list(found.values())
