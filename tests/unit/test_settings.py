import pytest

from torchfix_fx import environment, settings
from torchfix_fx.editing.declaration import Range, covers

NAMES = ["fx-hooks", "compile-once"]
MEANINGS = {name: [name] for name in NAMES}


@pytest.mark.parametrize(
    ("value", "off"),
    [
        *((value, True) for value in ("1", "true", " YES ", "On", "y", "all", "1,", '"1"', "'true'")),
        *((value, False) for value in ("", "0", "False", "fx-hooks")),
    ],
)
def test_off_switch(value, off, monkeypatch):
    monkeypatch.setenv("TORCHFIX_FX_DISABLE", value)
    assert environment.switched_off() is off


@pytest.mark.parametrize(
    ("value", "names"),
    [(" FX_Hooks , compile once,", NAMES), ("fxhooks", ["fx-hooks"]), ("0", []), ("false", []), ("", [])],
)
def test_patch_names_as_people_type_them(value, names, monkeypatch, caplog):
    monkeypatch.setenv("TORCHFIX_FX_DISABLE", value)
    assert settings.patch_names("TORCHFIX_FX_DISABLE", MEANINGS) == set(names)
    assert not caplog.records


def test_unknown_names_get_one_warning_with_the_valid_ones(monkeypatch, caplog):
    monkeypatch.setenv("TORCHFIX_FX_ENABLE", "nope,fx-hooks,neither")
    for _ in range(2):
        assert settings.patch_names("TORCHFIX_FX_ENABLE", MEANINGS) == {"fx-hooks"}
    (message,) = caplog.messages
    assert all(word in message for word in ("nope", "neither", *NAMES))


def test_malformed_guards_get_one_warning(monkeypatch, caplog):
    monkeypatch.setenv("TORCHFIX_FX_GUARD", " a.b : get, nocolon, a:b:c, m:Class.method, a.b:get, :x")
    assert settings.guarded_getters() == ["a.b:get", "m:Class.method"]
    (message,) = caplog.messages
    assert "nocolon" in message and "module:function" in message


@pytest.mark.parametrize(
    ("version", "answer"),
    [
        ("2.5.1", False),
        ("2.6.0+cu124", True),
        ("2.6.0a0+df5bbc09d1.nv24.12", None),
        ("2.9.0.dev20250801+rocm6.4", True),
        ("2.10.0", True),
        ("2.13.1rc1", True),
        ("2.9.0-vendor build 7", True),
        ("2.14.0.dev20260701", None),
        ("2.14.0", False),
        ("3.0.0a0+git1234", False),
    ],
)
def test_version_gate(version, answer):
    assert covers(Range("2.6", "2.14"), version) is answer
