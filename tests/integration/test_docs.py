import runpy
from pathlib import Path

from torchfix_fx.check.scenarios import SCENARIOS
from torchfix_fx.recording.kinds import KINDS

ROOT = Path(__file__).parents[2]


def test_patch_list_is_current():
    assert (ROOT / "docs" / "patches.md").read_text() == runpy.run_path(
        str(ROOT / "tools" / "patch_list.py")
    )["page"]()


def test_every_known_limit_is_explained():
    page = (ROOT / "docs" / "limits.md").read_text()
    limits = [name for name, each in SCENARIOS.items() if each.limit and not (each.gpu and each.patch)]
    assert not [name for name in limits if name not in page]


def test_every_kind_of_finding_is_explained():
    page = (ROOT / "docs" / "watching.md").read_text()
    assert not [kind for kind in KINDS if f"`{kind}`" not in page]
