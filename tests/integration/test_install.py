"""Every way of installing puts the hook in place, and uninstalling leaves nothing."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
HOOK_FIRES = """
import importlib.util, sys
assert any("torchfix_fx.hook" in repr(finder) for finder in sys.meta_path)
assert importlib.util.find_spec("torchfix_fx.patches") and not importlib.util.find_spec("patches")
"""


def run(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    project = tmp_path_factory.mktemp("source") / "project"
    shutil.copytree(
        ROOT, project, ignore=shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "__pycache__")
    )
    run("git", "init", cwd=project)
    run("git", "add", ".", cwd=project)
    run("git", "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "test", cwd=project)
    run(
        sys.executable,
        "-m",
        "build",
        "--no-isolation",
        "--outdir",
        project.parent,
        project,
        cwd=project.parent,
    )
    return {
        "wheel": list(project.parent.glob("*.whl")),
        "sdist": list(project.parent.glob("*.tar.gz")),
        "git": [f"git+{project.as_uri()}"],
        "editable": ["-e", project],
    }


@pytest.mark.parametrize("source", ["wheel", "sdist", "git", "editable"])
@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_install_and_uninstall(installer, source, sources, tmp_path):
    home = tmp_path / "env"
    venv.create(home, symlinks=True)
    python, site = home / "bin" / "python", next(home.glob("lib/*/site-packages"))
    # The build borrows setuptools, so that it needs no index.
    (site / "borrowed").mkdir()
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if entry.name.startswith(("setuptools", "_distutils_hack", "wheel", "packaging")):
            (site / "borrowed" / entry.name).symlink_to(entry)
    (site / "borrowed.pth").write_text("borrowed\nimport _distutils_hack; _distutils_hack.add_shim()\n")

    def manage(action, *arguments):
        before, after = (
            (["pip", "--python", python], []) if installer == "pip" else (["uv", "pip"], ["--python", python])
        )
        run(sys.executable, "-m", *before, action, *after, *arguments, cwd=tmp_path)

    manage("install", "--no-deps", "--no-build-isolation", *sources[source])
    run(python, "-c", HOOK_FIRES, cwd=tmp_path)
    run(home / "bin" / "torchfix-fx", "--version", cwd=tmp_path)
    manage("uninstall", "torchfix-fx", *(["-y"] if installer == "pip" else []))
    left = [path for path in home.rglob("*") if "torchfix" in path.name and path.suffix != ".pyc"]
    assert not left
