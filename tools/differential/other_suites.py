"""Other people's tests of what the package touches outside torch: CPython's, and the libraries' tests of loading."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from differential.suite import File

# peft's tests import the last two.
PACKAGES = ("transformers", "accelerate", "peft", "diffusers", "scipy", "datasets")
# Its source release has no tests.
DIFFUSERS = ("--branch", "v0.40.0", "https://github.com/huggingface/diffusers")
CPYTHON = [
    *(f"test_{name}.py" for name in ("ast", "math", "pickle", "threading", "threading_local")),
    "test_import/__init__.py",
    "test_importlib/**/test_*.py",
    "test_concurrent_futures/test_*.py",
]
LOADING = r"load|pretrained|dtype|meta|empty|init_|tied|offload|dispatch|low_cpu"
OF_LIBRARIES = {
    "accelerate": ["test_big_modeling.py", "test_modeling_utils.py", "test_offload.py"],
    "peft": ["test_integrations.py", "test_low_level_api.py", "test_initialization.py"],
    "diffusers": ["models/unets/test_models_unet_1d.py"],
}


def _ask(python, code):
    return subprocess.check_output([python, "-c", code], text=True).strip()


def _sources(folder, python, library):
    """Return a folder that holds the library's `tests` package."""
    home = folder / "sources" / library
    if not home.exists() and library == "diffusers":
        subprocess.run(["git", "clone", "--quiet", "--depth=1", *DIFFUSERS, home], check=True)
    elif not home.exists():
        version = _ask(python, f"import importlib.metadata as m; print(m.version({library!r}))")
        with tempfile.TemporaryDirectory() as scratch:
            wanted = ["--no-deps", "--no-binary", library, "--dest", scratch, f"{library}=={version}"]
            subprocess.run([sys.executable, "-m", "pip", "download", "--quiet", *wanted], check=True)
            shutil.unpack_archive(next(Path(scratch).iterdir()), scratch)
            shutil.copytree(next(Path(scratch).glob("*/tests")), home / "tests")
        (home / "tests" / "__init__.py").touch()
    return home


def files(folder, python):
    library = Path(_ask(python, "import sysconfig; print(sysconfig.get_path('stdlib'))"))
    if not (library / "test" / "test_ast.py").exists():
        raise SystemExit(f"{library} doesn't have CPython's tests")
    found = [
        File(f"cpython/{path.relative_to(library / 'test')}", path, library)
        for pattern in CPYTHON
        for path in sorted((library / "test").glob(pattern))
    ]
    for name, paths in OF_LIBRARIES.items():
        root = _sources(folder, python, name)
        found += [File(f"{name}/{path}", root / "tests" / path, root, names=LOADING) for path in paths]
    own = Path(__file__).with_name("others") / "test_transformers_loading.py"
    return [
        *found,
        File("transformers/loading", own, _sources(folder, python, "transformers"), names=LOADING),
    ]
