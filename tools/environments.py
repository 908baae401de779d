"""Makes an environment for a torch release, and installs this checkout in it."""

import atexit
import functools
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# conda-forge has CPU builds of these, at a third of the size of PyPI's CUDA builds.
FROM_CONDA_FORGE = ("2.5", "2.6", "2.7", "2.8", "2.9", "2.10", "2.12")


def uv(*arguments):
    subprocess.run([sys.executable, "-m", "uv", "--quiet", *map(str, arguments)], check=True)


def micromamba(*arguments, **variables):
    command = ["micromamba", *map(str, arguments), "--quiet", "--yes", "--channel", "conda-forge"]
    subprocess.run(command, env={**os.environ, **variables}, stdout=subprocess.DEVNULL, check=True)


@functools.cache
def wheel():
    """Built by way of the sdist, so that nothing stale in the checkout's build folder gets in."""
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder)
    uv("build", "--out-dir", folder, ROOT)
    return next(Path(folder).glob("*.whl"))


def prepare(folder, release, *packages):
    """Return the interpreter of FOLDER/RELEASE, which is made unless it exists."""
    home = folder / release
    python = home / "bin" / "python"
    if not python.exists() and release in FROM_CONDA_FORGE:
        micromamba("create", "--prefix", home, f"pytorch={release}.*=cpu*", "python=3.11")
    elif not python.exists():
        uv("venv", "--python", sys.executable, home)
    # Naming the release keeps another package from replacing torch.
    wanted = [f"torch=={release}.*", "numpy", "setuptools", *packages, wheel()]
    uv("pip", "install", "--python", python, "--compile-bytecode", "--reinstall-package=torchfix-fx", *wanted)
    return python


def variables_for(python):
    """The environment variables for a run on the CPU with the package's default settings."""
    variables = {name: value for name, value in os.environ.items() if not name.startswith("TORCHFIX_FX_")}
    variables.update(CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")
    home = Path(python).parent.parent
    if (home / "conda-meta").exists():
        variables["CONDA_PREFIX"] = str(home)  # conda-forge's Inductor looks for its headers there.
    return variables
