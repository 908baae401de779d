"""What `import-order` does about Python 3.15, which locks a submodule's parents along with it."""

import importlib._bootstrap

import pytest

pytestmark = pytest.mark.skipif(
    not hasattr(importlib._bootstrap, "_get_module_chain"), reason="needs Python 3.15"
)


def test_only_the_cyclic_packages_lose_their_parents_locks(python):
    python("""
        import importlib._bootstrap as bootstrap
        import sys
        import torch, torchfix_fx

        parent_was_locked = {}

        def notice(event, args):
            if event == "import":
                parent = args[0].rpartition(".")[0]
                if parent and args[0] not in parent_was_locked and parent not in sys.modules:
                    parent_was_locked[args[0]] = bootstrap._get_module_lock(parent).locked()

        sys.addaudithook(notice)
        import wsgiref.util, torch._inductor.runtime.hints
        torchfix_fx.revert()
        import torch._export.db.case

        assert parent_was_locked["wsgiref.util"]
        assert not parent_was_locked["torch._inductor.runtime.hints"]
        assert parent_was_locked["torch._export.db.case"]
    """)
