"""What a program with one thread could observe of the patches for decorators and sparse checks."""

import pytest
import torch

X = torch.ones(2, 2)


@pytest.mark.parametrize("decorator", [torch.autocast("cpu"), torch.profiler.record_function("label")])
def test_compiling_a_decorated_function(decorator, record_property):
    @decorator
    def product(x):
        y = x @ x
        torch._dynamo.graph_break()
        return y @ y

    def backend(graph, inputs):
        graphs.append(graph.code)
        return graph

    graphs = []
    torch._dynamo.reset()
    result = torch.compile(lambda x: product(x + 1), backend=backend)(X)
    record_property("observed", repr((result, graphs)))


def test_autocast_decorator_that_recurses(record_property):
    @torch.autocast("cpu")
    def descend(depth):
        return depth and descend(depth - 1)

    with torch.autocast("cpu", enabled=False):
        descend(1)
        record_property("observed", repr(torch.is_autocast_enabled("cpu")))


def test_sparse_checks_that_end_out_of_order(record_property):
    checks = torch.sparse.check_sparse_tensor_invariants
    first, second, seen = checks(), checks(), []
    with checks(False):
        first.__enter__()
        second.__enter__()
        for block in (first, second):
            block.__exit__(None, None, None)
            seen.append(checks.is_enabled())
    record_property("observed", repr(seen))
