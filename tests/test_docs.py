import runpy
from pathlib import Path

from torchfix_fx.check.scenarios import SCENARIOS

ROOT = Path(__file__).parent.parent


def test_patch_list_is_current():
    assert (ROOT / "docs" / "patches.md").read_text() == runpy.run_path(
        str(ROOT / "tools" / "patch_list.py")
    )["page"]()


def test_every_known_limit_is_explained():
    page = (ROOT / "docs" / "limits.md").read_text()
    assert not [name for name, each in SCENARIOS.items() if each.limit and not each.gpu and name not in page]
