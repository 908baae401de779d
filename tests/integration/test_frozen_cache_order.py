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


def test_a_function_that_was_never_compiled_runs_when_guards_are_skipped(python):
    python("""
    import torch
    from torchfix_fx.check.harness import Task, warm_call

    Task(warm_call()).result()
    cold = torch.compile(lambda x: x * 2, backend="eager")
    with torch.compiler.set_stance("eager_on_recompile", skip_guard_eval_unsafe=True):
        assert cold(torch.ones(1)) == 2
    """)
