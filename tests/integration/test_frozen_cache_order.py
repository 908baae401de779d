"""docs/limits.md's workaround for the lookups that nothing can repeat."""

import pytest
import torch


@pytest.mark.skipif(not hasattr(torch._C._dynamo.eval_frame, "_set_lru_cache"), reason="an older torch")
def test_no_false_miss_once_hits_move_no_entry(python):
    python("""
        import torch
        from torchfix_fx.check.scenarios import disturbed_calls

        def freeze_the_order_and_use_up_the_limit(compiled):
            torch._C._dynamo.eval_frame._set_lru_cache(False)
            disturbed_calls.use_up_the_recompile_limit(compiled)

        disturbed_calls.overtaken_lookup(freeze_the_order_and_use_up_the_limit)
    """)
