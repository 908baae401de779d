import os
import subprocess
import sys
import textwrap

import pytest


@pytest.fixture
def python(tmp_path):
    """Runs a program in a new interpreter, in a folder of its own, and returns the finished process."""

    def run(code, *flags, status=0, seconds=200, **variables):
        (tmp_path / "program.py").write_text(textwrap.dedent(code))
        clean = {name: value for name, value in os.environ.items() if not name.startswith("TORCHFIX_FX_")}
        done = subprocess.run(
            [sys.executable, *flags, "program.py"],
            cwd=tmp_path,
            env={**clean, "OMP_NUM_THREADS": "1", **variables},
            capture_output=True,
            text=True,
            timeout=seconds,
        )
        assert status in (None, done.returncode), done.stdout + done.stderr
        return done

    return run
