"""`status --edits` lists every change."""

COMPARISON = """
import gc, importlib, os, sys, types, torch, torchfix_fx
from torchfix_fx.check.harness import Task
from torchfix_fx.engine import status

def work():
    model, x = torch.nn.Sequential(torch.nn.Linear(2, 2)), torch.ones(2)
    with torch._dynamo.config.patch(verbose=False):
        torch.compile(lambda x: model(x).sum(), backend="aot_eager")(x).backward()
    Task(torch.compile(lambda x: x + 1, backend="eager", fullgraph=True), x).result()
    torch.export.export(model, (x,), strict=False).run_decompositions()
    torch.export.export(model, (x,), strict=True)

def identity(value):
    if type(value) is int:  # torch's counters move as it works.
        return []
    return [value, *value] if type(value) is list else [value]

def photograph():
    # Each entry has the name that a change of it has to be listed under, and what must stay the same object.
    gc.collect()
    seen = {}
    for each in gc.get_objects():
        if type(each) is types.FunctionType:
            seen[each] = (f"{each.__globals__.get('__name__')}:{each.__qualname__}", [each.__code__])
    for name, module in list(sys.modules.items()):
        if issubclass(type(module), types.ModuleType) and not name.startswith(("torchfix_fx", "__")):
            seen[name] = (name, [type(module)])
            for key, value in list(types.ModuleType.__getattribute__(module, "__dict__").items()):
                seen[name, key] = (f"{name}:{key}", identity(value))
                if issubclass(type(value), type) and vars(value).get("__module__") == name:
                    for member, inner in vars(value).items():
                        seen[name, key, member] = (f"{name}:{value.__qualname__}.{member}", identity(inner))
    return seen

def changes(before, after):
    def differs(key):
        if key in before and key in after:
            return list(map(id, before[key][1])) != list(map(id, after[key][1]))
        if type(key) is not tuple or key[-1].startswith("__"):
            return False
        return key[0] in before if len(key) == 2 else key[:2] in before and not differs(key[:2])
    return {(after.get(key) or before[key])[0] for key in before.keys() | after.keys() if differs(key)}

importlib.import_module("torch._inductor.compile_fx"), importlib.import_module("torch._export.serde.serialize")
work(), work()
first = photograph()
work()
stock = photograph()
noise = changes(first, stock)  # What torch's own work changes.
os.environ.update(TORCHFIX_FX_DISABLE="0", TORCHFIX_FX_ENABLE="random-streams,thread-streams")
torchfix_fx.apply(strict=True)
for step in (bool, work):
    step()
    listed = {each["target"] for each in status.edits()}
    found = changes(stock, photograph()) - noise
    assert len(found) > 100, found
    print(*sorted(found - listed))
"""


def test_no_change_is_unlisted(python):
    unlisted = set(python(COMPARISON, TORCHFIX_FX_DISABLE="1").stdout.split())
    unlisted.discard("torch._subclasses.fake_tensor:op_implementations_checks")  # It is fake_impls' own list.
    unlisted.discard("_frozen_importlib:_get_module_chain")  # Listed as importlib._bootstrap, its other name.
    assert unlisted == {"sys:meta_path"}  # That is among the package's own effects.
