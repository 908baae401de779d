"""Places the start-up files at the top of site-packages. The metadata is in pyproject.toml."""

from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

STARTUP_FILES = ("torchfix_fx.pth", "torchfix_fx.start")


class BuildWithStartupFiles(build_py):
    def run(self) -> None:
        super().run()
        # An editable wheel is packed from install_lib, and ignores build_lib.
        editable = self.editable_mode
        root = self.get_finalized_command("install").install_lib if editable else self.build_lib
        self.mkpath(root)
        for name in STARTUP_FILES:
            self.copy_file(name, str(Path(root, name)))


setup(cmdclass={"build_py": BuildWithStartupFiles})
