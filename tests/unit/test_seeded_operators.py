"""Walks every operator that torch tags as seeded, so that a new one can't slip by."""

import pytest
import torch

from torchfix_fx import random_stream
from torchfix_fx.patches.streams import kernels

BY_NAME = {
    "size": [16],
    "n": 16,
    "low": 0,
    "from": 0,
    "high": 99,
    "to": 99,
    "num_samples": 2,
    "num_layers": 1,
}
BY_TYPE = {"float": 0.5, "bool": True, "int": 1, "number": 0.5, "Optional[bool]": True}


def seeded_operators():
    for name in sorted(torch._C._dispatch_get_all_op_names()):
        namespace, _, base = name.partition("::")
        base, _, overload = base.partition(".")
        if namespace == "aten":
            operator = getattr(getattr(torch.ops.aten, base), overload or "default")
            if torch.Tag.nondeterministic_seeded in operator.tags or "Generator" in str(operator._schema):
                yield operator


def tensor_for(parameter, name, device):
    if parameter.is_out:
        dtype = {"multinomial": torch.int64, "randperm": torch.int64}.get(name)
        dtype = torch.bool if parameter.name == "out1" and "dropout" in name else dtype
        # rrelu doesn't resize it.
        return torch.zeros((4, 8) if "rrelu" in name else 0, dtype=dtype, device=device)
    if parameter.name in ("low", "high"):
        return torch.tensor(BY_NAME[parameter.name])
    shape = torch.Size((1, 2, 8, 16) if parameter.name in ("query", "key", "value") else (4, 8))
    values = torch.linspace(0.1, 0.9, shape.numel(), device=device).view(shape)
    if device == "cuda" and len(shape) == 4:
        return values.bfloat16()
    return -values if "rrelu" in name else values


def call(operator, device):
    """Return its first result, for arguments that suit most operators."""
    arguments = {}
    for each in operator._schema.arguments:
        kind = str(each.type)
        if kind == "Tensor":
            arguments[each.name] = tensor_for(each, operator._opname, device)
        elif each.name == "device":
            arguments[each.name] = torch.device(device)
        elif each.name in ("dropout_p", "training") or not each.has_default_value():
            if each.name not in BY_NAME and kind not in BY_TYPE and not kind.startswith("Optional"):
                raise TypeError(f"no value for {each.name}")
            arguments[each.name] = BY_NAME.get(each.name, BY_TYPE.get(kind))
    result = operator(**arguments)
    first = result[0] if isinstance(result, (tuple, list)) else result
    return first.tolist() if isinstance(first, torch.Tensor) else first


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_each_draws_from_the_block(device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    shared = (
        torch.default_generator
        if device == "cpu"
        else torch.cuda._get_generator(torch.device("cuda", torch.cuda.current_device()))
    )
    have_kernels, drew, not_run = set(kernels.random_operators()), [], []
    for operator in seeded_operators():
        torch.manual_seed(1)
        before = shared.get_state()
        try:
            alone = call(operator, device)
        except (RuntimeError, TypeError, IndexError, ValueError):
            not_run.append(operator)
            continue
        if not torch.equal(shared.get_state(), before):
            drew.append(operator)
            torch.manual_seed(2)
            before = shared.get_state()
            with random_stream(1):
                assert call(operator, device) == alone, operator
            assert torch.equal(shared.get_state(), before), operator
    assert len(drew) > 90
    # What these arguments don't suit either has our kernel, or is made of other operators.
    keys = (
        "CompositeImplicitAutograd",
        "CompositeExplicitAutograd",
        "CompositeExplicitAutogradNonFunctional",
    )
    for operator in set(not_run) - have_kernels:
        has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
        assert any(has_kernel(operator.name(), key) for key in keys) or not has_kernel(
            operator.name(), device.upper()
        ), operator
