import ast
import runpy

import pytest

from torchfix_fx.editing import fingerprint

FUNCTION = """
def scale(x, factor=2):
    if x:
        y = f"{x:>{factor}}"
    print("done")
    return y * factor
"""


@pytest.fixture
def digest(tmp_path):
    def of(text, **only_lines_with):
        (file := tmp_path / f"{len(list(tmp_path.iterdir()))}.py").write_text(text)
        return fingerprint.digest(fingerprint.essence_of(runpy.run_path(str(file))["scale"], only_lines_with))

    return of


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("    if x", '    """Scale it."""\n    # Why.\n\n    if x'),
        ("x, factor=2):", "x: int, factor: int = 2) -> str:"),
        ("y = ", "y: str = "),
        ("    if x", "    y: str\n    if x"),
        ('print("done")', "print(\n        'done',\n    )"),
    ],
)
def test_notes_and_layout_do_not_count(old, new, digest):
    assert old in FUNCTION and digest(FUNCTION.replace(old, new)) == digest(FUNCTION)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("=2", "=2.0"),
        ("=2", "=None"),
        ("* f", "+ f"),
        ("    print", "        print"),
        (">", "<"),
        ("x,", "x, *,"),
    ],
)
def test_any_change_of_meaning_counts(old, new, digest):
    assert digest(FUNCTION.replace(old, new)) != digest(FUNCTION)


def test_listed_names_narrow_it_to_their_statements_and_the_conditions_around_those(digest):
    narrow = digest(FUNCTION, scale=["y"])
    assert digest(FUNCTION.replace("done", "over"), scale=["y"]) == narrow
    assert digest(FUNCTION.replace("if x", "if not x"), scale=["y"]) != narrow


def test_it_is_the_same_on_every_python():
    assert fingerprint.digest(ast.parse(FUNCTION)) == "571326658cb2"
