"""Breaks each hook in turn, in a fork of its own, under each piece of work that reaches it. Prints what came of it.

A hook is a function that a patch or a watcher has handed to its `Edits`. One that surrounds is broken before and after
its `yield`. With the package off, it prints the results of the work alone.
"""

import faulthandler
import gc
import importlib.util
import inspect
import io
import json
import logging.handlers
import os
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from types import FunctionType

import torch

import torchfix_fx
from torchfix_fx.check.harness import Backend, Task
from torchfix_fx.check.operations import Net, X
from torchfix_fx.editing import Hook, faults
from torchfix_fx.editing.functions import code_tree
from torchfix_fx.isolation import lock_order
from torchfix_fx.isolation.locks import Lock

FAULT = "a fault on purpose"
torch.manual_seed(0)
net = Net()


def compile_and_train():
    torch.compiler.reset()
    backend, x = Backend("aot_eager"), X.clone().requires_grad_()
    compiled = torch.compile(lambda x: net(x).sin(), backend=backend, fullgraph=True, dynamic=False)
    with torch._dynamo.config.patch(verbose=True), ThreadPoolExecutor(1) as pool:
        compiled(x).sum().backward()
        again = pool.submit(compiled, x).result(60)
    return x.grad.tolist(), again.tolist(), len(backend.runs), torch._dynamo.config.verbose


def trace():
    with torch.fx.traceback.preserve_node_meta():
        traced = torch.fx.symbolic_trace(net)
    return traced.code, torch.fx.experimental.proxy_tensor.make_fx(net)(X).code, traced(X).tolist()


def export():
    loose, strict = (torch.export.export(net, (X,), strict=each) for each in (False, True))
    torch.export.save(loose, file := io.BytesIO())
    loaded = torch.export.load(io.BytesIO(file.getvalue()))
    return loose.graph_module.code, strict.graph_module.code, loaded.module()(X).tolist()


def load():
    models = [kind.from_pretrained(kind.__name__, torch_dtype=torch.float64) for kind in kinds]
    with accelerate.init_empty_weights():
        device = Task(lambda: torch.nn.Linear(1, 1).weight.device.type).result()
    with peft.utils.integrations.init_empty_weights(), peft.utils.integrations._skip_init_on_device():
        skipped = torch.nn.Linear(1, 1).weight.device.type
    weights = [(str(each.dtype), each.sum().item()) for model in models for each in model.parameters()]
    return weights, device, skipped


WORK = [compile_and_train, trace, export]
if all(map(importlib.util.find_spec, ("transformers", "diffusers", "accelerate", "peft"))):
    import accelerate
    import diffusers
    import peft
    import transformers

    config = transformers.GPT2Config(n_layer=1, n_embd=4, n_head=1, n_positions=4, vocab_size=4)
    small = {"in_channels": 4, "num_attention_heads": 1, "attention_head_dim": 4, "norm_num_groups": 1}
    saved = [transformers.GPT2LMHeadModel(config), diffusers.Transformer2DModel(**small)]
    kinds = [type(model) for model in saved]
    for model in saved:
        model.save_pretrained(type(model).__name__)
    WORK.append(load)


def outcome(work):
    """With what the work leaves behind."""
    result, after = work(), torch.nn.Linear(1, 1)
    state = (str(torch.get_default_dtype()), torch.compiler.is_compiling(), torch.backends.mkldnn.enabled)
    return json.loads(json.dumps([result, state, after.weight.device.type, net(X).tolist()]))


def all_hooks():
    objects = gc.get_objects()
    hooks = [each.generator_function for each in objects if type(each) is Hook]
    hooks += [
        faults.stand_in_of(each)
        for each in objects
        if type(each) is FunctionType and faults.stand_in_of(each) is not each
    ]
    methods = [getattr(each, "func", each) for each in hooks]
    functions = {getattr(each, "__func__", each) for each in methods}
    by_name = {}
    for each in filter(inspect.isfunction, functions):
        by_name.setdefault(f"{each.__globals__['__name__']}:{each.__code__.co_firstlineno}", []).append(each)
    return by_name


def divert(function, action):
    """Make the very function object call action(what it was, ...)."""
    stock = FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, function.__closure__
    )
    stock.__kwdefaults__ = function.__kwdefaults__
    cells, scope = ", ".join(function.__code__.co_freevars), {}
    call = "'action'.__call__('stock', *args, **kwargs)"
    exec(f"def outer({cells}): return lambda *args, **kwargs: {call} if True else [{cells}]", scope)
    code = list(code_tree(scope["outer"].__code__))[1]
    code = code.replace(
        co_consts=tuple({"action": action, "stock": stock}.get(each, each) for each in code.co_consts)
    )
    for each in (code, action.__code__):
        torch._dynamo.eval_frame.skip_code(each)
    function.__code__ = code


def fail_before(stock, /, *args, **kwargs):
    raise KeyError(FAULT)


def fail_after(stock, /, *args, **kwargs):
    generator = stock(*args, **kwargs)
    try:
        yielded = next(generator)
    except StopIteration:
        raise KeyError(FAULT) from None
    try:
        yield yielded
    finally:
        generator.throw(KeyError(FAULT))


def in_a_fork(function, *arguments):
    if (child := os.fork()) == 0:
        faulthandler.dump_traceback_later(120, exit=True)
        try:
            answer = function(*arguments)
        except BaseException:
            answer = traceback.format_exc(-6)
        with open("answer.json", "w") as file:
            json.dump(answer, file)
        os._exit(0)
    if status := os.waitpid(child, 0)[1]:
        return f"ended with status {status}"
    with open("answer.json") as file:
        return json.load(file)


def reached_by(work):
    """The hooks that it reaches, and whether each is a generator."""
    reached = {}
    for name, functions in hooks.items():

        def note(stock, /, *args, _name=name, **kwargs):
            reached[_name] = False
            result = stock(*args, **kwargs)
            reached[_name] = inspect.isgenerator(result) and inspect.isgeneratorfunction(stock)
            return result

        for function in functions:
            divert(function, note)
    outcome(work)
    return reached


def problem_with(work, name, fail):
    logging.getLogger("torchfix_fx").addHandler(log := logging.handlers.BufferingHandler(1000))
    logging.getLogger("torchfix_fx").propagate = False
    for function in hooks[name]:
        divert(function, fail)
    assert outcome(work) == expected[work.__name__], "other results"
    held = [each.name for each in (*locks, *gc.get_objects()) if type(each) is Lock and each.claims]
    assert not held + lock_order.held_here(), "a lock is held"
    reported = torchfix_fx.report()["failed_patches"]
    shown = {each["name"] for each in torchfix_fx.status()["patches"] if each["state"] == "failed"}
    assert reported and shown == reported.keys() - {"watching"}, (shown, reported)
    assert sum("a fault of torchfix-fx" in each.getMessage() for each in log.buffer) == len(reported)
    return None


torchfix_fx.watch()
expected = {work.__name__: [outcome(work), outcome(work)][1] for work in WORK}
problems = {}
if torchfix_fx.status()["enabled"]:
    hooks, locks = all_hooks(), [each for each in gc.get_objects() if type(each) is Lock]
    gc.freeze()  # It makes each fork quicker, and hides the older objects from get_objects.
    for work in WORK:
        for name, is_generator in in_a_fork(reached_by, work).items():
            for fail in (fail_before, fail_after)[: 1 + is_generator]:
                problems[f"{work.__name__} {name} {fail.__name__}"] = in_a_fork(
                    problem_with, work, name, fail
                )
print(json.dumps({"results": expected, "problems": problems}))
sys.stdout.flush()
os._exit(0)
