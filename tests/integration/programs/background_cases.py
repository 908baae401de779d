"""Tests of compile_in_background. They have a process of their own, since the first of them turns its patches on."""

import contextlib
import copy
import gc
import random
import threading
import types
import warnings
import weakref

import pytest
import torch
import torch._dynamo
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.checkpoint import checkpoint

import torchfix_fx
from torchfix_fx import compile_in_background
from torchfix_fx.check.harness import Backend, in_parallel, wait
from torchfix_fx.patches.background.job import Job

X = torch.arange(6.0).reshape(2, 3)
SECONDS = 120


@pytest.fixture(autouse=True)
def clean_slate():
    torchfix_fx.watch()
    torch.compiler.reset()
    yield
    settle()
    assert not torchfix_fx.report()["failed_patches"]


@pytest.fixture
def inline_reasons(caplog):
    return lambda: [
        each.getMessage() for each in caplog.records if "in the call, not in" in each.getMessage()
    ]


@pytest.fixture
def held():
    """A backend whose compile stands still until `resume` is set."""
    began, resume = threading.Event(), threading.Event()

    def pause():
        began.set()
        wait(resume)

    backend = Backend(on_compile=pause)
    backend.began, backend.resume = began, resume
    yield backend
    resume.set()


def settle():
    assert torchfix_fx.wait_for_compiles(SECONDS)


def off_the_main_thread():
    assert threading.current_thread() is not threading.main_thread()


def in_the_background(inner="eager"):
    return Backend(inner, on_compile=off_the_main_thread)


def rounds(count, call):
    for _ in range(count):
        result = call()
        settle()
    return result


def double(x):
    return x * 2


@pytest.mark.parametrize("fullgraph", [False, True])
def test_calls_go_on_while_the_compile_stands_still(held, fullgraph):
    fast = compile_in_background(double, backend=held, fullgraph=fullgraph, dynamic=False)
    assert torch.equal(fast(X), X * 2)
    wait(held.began)
    for result in in_parallel(
        lambda index: torch.equal(fast(X[:, : index % 2 + 2]), X[:, : index % 2 + 2] * 2), 4
    ):
        assert result
    assert not torchfix_fx.wait_for_compiles(0) and not held.runs
    report = torchfix_fx.report()
    assert report["pending_compiles"] == 2
    assert [each["subject"] for each in report["in_flight"] if each["kind"] == "pending-compile"] == [
        "double"
    ] * 2
    held.resume.set()
    settle()
    with torch.compiler.set_stance("eager_on_recompile"):
        assert torch.equal(fast(X), X * 2) and torch.equal(fast(X[:, :2]), X[:, :2] * 2)
    held.expect(compiles=2, runs=2)


def test_a_plain_compile_beside_it_is_still_made_in_the_call():
    compile_in_background(double, backend="eager")
    backend = Backend()
    torch.compile(double, backend=backend)(X)
    backend.expect(compiles=1, runs=1)


def test_it_is_a_decorator_and_its_result_can_be_copied():
    backend = in_the_background()
    decorated = compile_in_background(backend=backend)(double)
    rounds(2, lambda: decorated(X))
    backend.expect(compiles=1, runs=1)
    model = torch.nn.Linear(3, 1)
    twin = copy.deepcopy(compile_in_background(model, backend="eager"))
    assert torch.equal(rounds(2, lambda: twin(X)), model(X))


def test_side_effects_happen_once_also_around_graph_breaks():
    def step(model, x, log):
        log.append("before")
        x.add_(1)
        torch._dynamo.graph_break()
        y = model(x)
        torch._dynamo.graph_break()
        log.append("after")
        return y + 1

    backend, model = in_the_background("aot_eager"), torch.nn.BatchNorm1d(3)
    fast, twin = compile_in_background(step, backend=backend), copy.deepcopy(model)
    x, expected_x = X.clone(), X.clone()
    for _ in range(4):
        log, before = [], len(backend.runs)
        torch.testing.assert_close(fast(model, x, log), step(twin, expected_x, []))
        settle()
        assert log == ["before", "after"] and torch.equal(x, expected_x)
        torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert len(backend.runs) - before == len(backend.compiles) == 3


def test_the_compile_is_for_a_cache_as_the_call_found_it():
    class Cache:
        def __init__(self):
            self.layers = [{"keys": None}]

    def attend(x, cache):
        layer = cache.layers[0]
        layer["keys"] = x if layer["keys"] is None else torch.cat([layer["keys"], x])
        return layer["keys"].sum()

    backend = in_the_background()
    fast = compile_in_background(attend, backend=backend)
    assert rounds(2, lambda: fast(X, Cache())) == X.sum()
    backend.expect(compiles=1, runs=1)


def test_an_argument_that_is_also_a_global_is_never_taken_for_two(inline_reasons):
    shared = []

    def count(x, items):
        items.append(1)
        return x * len(shared)

    backend = Backend()
    fast = compile_in_background(count, backend=backend)
    for _ in range(3):
        shared.clear()
        assert torch.equal(fast(X, shared), X)
        settle()
    assert backend.runs and "in another way" in inline_reasons()[0]


def test_generate_with_a_cache():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(
        n_layer=1, n_head=2, n_embd=16, vocab_size=50, bos_token_id=0, eos_token_id=None
    )
    model, backend = transformers.GPT2LMHeadModel(config).eval(), in_the_background()

    def generate():
        return model.generate(torch.tensor([[1, 2, 3]]), max_new_tokens=4, do_sample=False, pad_token_id=0)

    expected = generate()
    model.forward = compile_in_background(model.forward, backend=backend)
    for _ in range(4):
        before = len(backend.runs)
        assert torch.equal(generate(), expected)
        settle()
    assert len(backend.runs) - before == 4


def test_no_random_stream_is_drawn_from_or_rewound(held):
    def draws_too(graph, inputs):
        torch.rand(5)
        return held(graph, inputs)

    def draw():
        return torch.rand(1).item(), random.random()

    torch.manual_seed(0), random.seed(0)
    expected = [draw() for _ in range(3)]
    fast = compile_in_background(double, backend=draws_too)
    torch.manual_seed(0), random.seed(0)
    fast(X)
    drawn = [draw()]
    wait(held.began)
    drawn.append(draw())
    held.resume.set()
    settle()
    assert [*drawn, draw()] == expected
    state = random.getstate()
    random.random()
    random.setstate(state)
    assert random.getstate() == state


class CosineForSine(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return (torch.cos if function is torch.sin else function)(*args, **kwargs or {})


STATES = {
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu", dtype=torch.float16),
    "function mode": CosineForSine,
}


@pytest.mark.parametrize("state", STATES)
def test_compiled_code_is_reached_in_the_callers_state(state):
    weight, backend = torch.ones(3, 3, requires_grad=True), in_the_background()

    def project(x):
        return torch.sin(x @ weight)

    def call(function):
        with STATES[state]():
            return function(X)

    fast = compile_in_background(project, backend=backend)
    result, expected = rounds(2, lambda: call(fast)), call(project)
    torch.testing.assert_close(result, expected)
    assert result.requires_grad == expected.requires_grad
    backend.expect(compiles=1, runs=1)


def test_the_compile_has_the_callers_settings():
    seen = []
    backend = Backend(on_compile=lambda: seen.append(torch._dynamo.config.recompile_limit))
    fast = compile_in_background(double, backend=backend, dynamic=True)
    with torch._dynamo.config.patch(recompile_limit=77):
        fast(torch.ones(2, 3))
    settle()
    fast(torch.ones(5, 7))
    assert seen == [77]
    backend.expect(compiles=1, runs=1)


def test_the_backward_pass_waits_for_no_compile():
    compiled_on = []

    def compiler(graph, inputs):
        compiled_on.append(threading.current_thread())
        return torch._functorch.aot_autograd.make_boxed_func(graph.forward)

    backend = torch._dynamo.backends.common.aot_autograd(fw_compiler=compiler, bw_compiler=compiler)
    fast, x = (
        compile_in_background(lambda x: x.sin().sin().sum(), backend=backend),
        X.clone().requires_grad_(),
    )
    loss = rounds(2, lambda: fast(x))
    loss.backward(retain_graph=True)
    loss.backward()
    torch.testing.assert_close(x.grad, 2 * X.sin().cos() * X.cos())
    assert len(compiled_on) == 2 and threading.current_thread() not in compiled_on


def test_a_compiles_error_reaches_each_later_caller():
    def breaks(x):
        torch._dynamo.graph_break()
        return x + 1

    fast = compile_in_background(breaks, backend="eager", fullgraph=True)
    assert torch.equal(rounds(1, lambda: fast(X)), X + 1)
    for _ in range(2):
        with pytest.raises(torch._dynamo.exc.Unsupported):
            fast(X)


def test_a_bad_request_makes_no_other_wait():
    backend = in_the_background()
    fast = compile_in_background(lambda x: x @ X, backend=backend)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        fast(X)
    settle()
    rounds(2, lambda: fast(X.T))
    backend.expect(compiles=1, runs=1)


def test_the_recompile_limit_holds():
    backend = in_the_background()
    fast = compile_in_background(double, backend=backend, dynamic=False)
    with torch._dynamo.config.patch(recompile_limit=2):
        for size in range(2, 7):
            assert torch.equal(rounds(2, lambda size=size: fast(torch.ones(size))), torch.full([size], 2.0))
    backend.expect(compiles=2, runs=2)


def test_a_setting_that_a_block_makes_for_the_process_is_compiled_in_the_call(held, inline_reasons):
    compile_in_background(torch.neg, backend=held)(X)
    wait(held.began)
    backend = Backend()
    fast = compile_in_background(double, backend=backend)

    def call():
        with sdpa_kernel(SDPBackend.MATH):
            return fast(X)

    call()
    held.resume.set()
    settle()
    call()
    backend.expect(compiles=1, runs=1)
    assert "process-wide settings" in inline_reasons()[0]
    assert any("process-wide settings" in each["message"] for each in torchfix_fx.report()["findings"])


def test_state_that_only_the_caller_sees_is_compiled_in_the_call(inline_reasons):
    own, backend = threading.local(), Backend()
    own.factor = 5
    fast = compile_in_background(lambda x: x * own.factor, backend=backend)
    for _ in range(5):
        assert torch.equal(rounds(1, lambda: fast(X)), X * 5)
    assert backend.runs and inline_reasons()


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_replays_the_code_that_it_ran(reentrant, inline_reasons):
    backend, x = Backend("aot_eager"), X.clone().requires_grad_()
    loss = checkpoint(
        compile_in_background(lambda x: x.sin().exp(), backend=backend), x, use_reentrant=reentrant
    )
    settle()
    loss.sum().backward()
    torch.testing.assert_close(x.grad, X.sin().exp() * X.cos())
    assert len(backend.runs) == 2 and "checkpoint" in inline_reasons()[0]


def test_an_optimizer_is_compiled_in_the_call(inline_reasons):
    def train(wrap):
        weight = torch.ones(3, requires_grad=True)
        optimizer = torch.optim.SGD([weight], lr=0.1, momentum=0.9)
        weight.grad = X[1]
        rounds(4, wrap(optimizer.step))
        return weight

    backend = Backend()
    torch.testing.assert_close(
        train(lambda step: compile_in_background(step, backend=backend)), train(lambda step: step)
    )
    assert backend.runs and "optimizer" in inline_reasons()[0]


def test_ddp_is_compiled_in_the_call(tmp_path, inline_reasons):
    torch.distributed.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        backend, layer = Backend(), torch.nn.Linear(3, 1)
        model = torch.nn.parallel.DistributedDataParallel(compile_in_background(layer, backend=backend))
        model(X).sum().backward()
        assert backend.runs and torch.equal(layer.weight.grad[0], X.sum(0)) and "ranks" in inline_reasons()[0]
    finally:
        torch.distributed.destroy_process_group()


def test_a_compiled_function_inside_an_eager_call_does_not_wait(held):
    inner = torch.compile(double, backend=Backend(on_compile=pytest.fail))
    fast = compile_in_background(lambda x: inner(x) + 1, backend=held)
    assert torch.equal(fast(X), X * 2 + 1)
    held.resume.set()
    assert torch.equal(rounds(2, lambda: fast(X)), X * 2 + 1)


def test_cond_inside_an_eager_call_has_its_gradients():
    weight = torch.ones(3, requires_grad=True)
    fast = compile_in_background(
        lambda x: torch.cond(x.sum() > 0, lambda x: x * weight, lambda x: x - weight, (x,)), backend="eager"
    )
    fast(X).sum().backward()
    assert torch.equal(weight.grad, X.sum(0))


@pytest.mark.parametrize("wrap", ["plain", "checkpoint", "reentrant checkpoint", "compiled", "cached"])
def test_flex_attention_is_compiled_inside_an_eager_call(wrap, recwarn):
    backend, query = Backend(), torch.randn(1, 1, 8, 16)
    flex = {
        "compiled": torch.compile(flex_attention, backend=backend),
        "cached": torchfix_fx.compiled_flex_attention("cpu", backend=backend),
    }.get(wrap, flex_attention)

    def attend(scale):
        return flex(query, query, query) * scale

    def model(scale):
        return (
            checkpoint(attend, scale, use_reentrant="reentrant" in wrap)
            if "checkpoint" in wrap
            else attend(scale)
        )

    scale = torch.ones((), requires_grad=True)
    result = compile_in_background(model, backend=backend)(scale)
    result.sum().backward()
    torch.testing.assert_close(result, torch.nn.functional.scaled_dot_product_attention(query, query, query))
    assert len(backend.runs) == (2 if "checkpoint" in wrap else 1)
    assert not [each for each in recwarn if "without torch.compile" in str(each.message)]


def test_flex_attention_by_itself_is_compiled_in_the_call():
    backend, query = Backend(), torch.randn(1, 1, 8, 16)
    fast = compile_in_background(flex_attention, backend=backend, fullgraph=True)
    fast(query, query, query), fast(query, query, query)
    backend.expect(compiles=1, runs=2)


def test_a_call_that_raises_is_over():
    backend = in_the_background()
    with contextlib.suppress(ZeroDivisionError):
        compile_in_background(lambda x: x + 1 / 0, backend="eager")(X)
    fast = compile_in_background(double, backend=backend)
    rounds(2, lambda: fast(X))
    backend.expect(compiles=1, runs=1)


def test_the_backlog_is_bounded_and_lets_go_of_the_tensors(held):
    kept = []
    for number in range(6):
        function = types.FunctionType(double.__code__.replace(co_name=f"double_{number}"), globals())
        fast = compile_in_background(function, backend=lambda *args: held(args[0], []), dynamic=True)
        for size in range(2, 22):
            x = torch.ones(size)
            kept.append(weakref.ref(x))
            fast(x)
    del x
    assert torchfix_fx.report()["pending_compiles"] == sum(each() is not None for each in kept) == 32
    gc.disable()
    try:
        held.resume.set()
        settle()
        assert not any(each() is not None for each in kept)
    finally:
        gc.enable()


def test_a_reset_drops_what_is_pending(held):
    fast = compile_in_background(double, backend=held, dynamic=False)
    fast(X), fast(X[0])
    wait(held.began)
    reset = threading.Thread(target=torch.compiler.reset)
    reset.start()
    held.resume.set()
    reset.join(SECONDS)
    settle()
    assert not reset.is_alive() and not torch._dynamo.eval_frame._debug_get_cache_entry_list(double.__code__)
    assert torch.equal(rounds(2, lambda: fast(X)), X * 2) and len(held.runs) == 1


@contextlib.contextmanager
def with_a_hook(model):
    with model[0].register_forward_hook(lambda module, args, result: result * 0):
        yield


@contextlib.contextmanager
def in_eval_mode(model):
    model.eval()
    yield
    model.train()


@pytest.mark.parametrize("block", [with_a_hook, in_eval_mode])
def test_a_state_that_lasts_only_for_the_call_gets_its_own_code(block, monkeypatch):
    def run_once_the_block_has_ended(job):
        wait(has_ended)
        run(job)

    run, has_ended = Job.run, threading.Event()
    monkeypatch.setattr(Job, "run", run_once_the_block_has_ended)
    model, backend = (
        torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Dropout(1.0), torch.nn.Sigmoid()),
        Backend(),
    )
    model.train(block is in_eval_mode)
    fast = compile_in_background(model, backend=backend)
    for _ in range(6):
        before = len(backend.runs)
        has_ended.clear()
        with block(model):
            assert torch.equal(fast(X), model(X))
        has_ended.set()
        settle()
    assert len(backend.runs) > before and len(backend.compiles) == 2


def test_state_that_is_gone_does_not_get_the_function_skipped():
    def step(x, values):
        for _ in range(2):
            x = x.sin() + next(values)
        return x

    backend = Backend()
    fast = compile_in_background(step, backend=backend)
    assert torch.equal(rounds(3, lambda: fast(X, iter((X, X)))), step(X, iter((X, X))))
    assert backend.runs


def test_code_below_a_graph_break_in_a_loop_is_reached(inline_reasons):
    def step(x):
        for _ in range(len(x)):
            x = double(x)
            torch._dynamo.graph_break()
        return x

    backend = in_the_background()
    fast = compile_in_background(step, backend=backend)
    assert torch.equal(rounds(5, lambda: fast(X)), X * 4)
    assert backend.runs and not inline_reasons()


def test_other_keys_of_a_dict_may_change_meanwhile(held):
    state = {"scale": 2}
    fast = compile_in_background(lambda x: x * state["scale"], backend=held)
    fast(X)
    wait(held.began)
    state["unrelated"] = 1
    held.resume.set()
    settle()
    assert torch.equal(fast(X), X * 2)
    held.expect(compiles=1, runs=1)


def with_math_attention(x):
    with sdpa_kernel(SDPBackend.MATH):
        return x + 1


def with_a_derivative(x):
    return torch.func.jvp(torch.sin, (x,), (x,))[1]


@sdpa_kernel(SDPBackend.MATH)
def decorated_with_math_attention(x):
    return x + 1


def calling_a_decorated_function(x):
    return decorated_with_math_attention(x) + 1


def with_its_own_warning_filters(x):
    with warnings.catch_warnings():
        return x + 1


@pytest.mark.parametrize(
    "function",
    [with_math_attention, calling_a_decorated_function, with_its_own_warning_filters, with_a_derivative],
)
def test_a_switch_of_the_whole_process_is_traced_only_in_the_call(function, inline_reasons):
    if function is calling_a_decorated_function and torch.__version__ < "2.9":
        pytest.skip("Dynamo doesn't trace that decorator")
    backend = Backend("aot_eager")
    fast = compile_in_background(function, backend=backend)
    torch.testing.assert_close(rounds(2, lambda: fast(X)), function(X))
    backend.expect(compiles=1, runs=1)
    assert "the whole process" in inline_reasons()[0]


@pytest.mark.parametrize("mark", [torch.compiler.allow_in_graph, torch.compiler.assume_constant_result])
def test_a_function_that_the_compile_really_calls_is_called_on_the_callers_thread(mark, inline_reasons):
    state, backend = threading.local(), Backend("aot_eager")
    state.scale = 3
    scale = mark(lambda: torch.full((), getattr(state, "scale", 1)))
    fast = compile_in_background(lambda x: x * scale(), backend=backend)
    assert torch.equal(rounds(3, lambda: fast(X)), X * 3)
    backend.expect(compiles=1, runs=2)
    assert mark.__name__ in inline_reasons()[0]


def test_so_is_an_autograd_function_that_is_allowed_in_the_graph(inline_reasons):
    @torch.compiler.allow_in_graph
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * getattr(state, "scale", 1)

    state = threading.local()
    state.scale = 3
    fast = compile_in_background(lambda x: Scale.apply(x), backend="aot_eager")
    assert torch.equal(rounds(3, lambda: fast(X)), X * 3)
    assert "allow_in_graph" in inline_reasons()[0]


@pytest.mark.skipif(not hasattr(torch._dynamo, "nonstrict_trace"), reason="needs nonstrict_trace")
def test_so_is_a_marked_method(inline_reasons):
    class Model(torch.nn.Module):
        @torch._dynamo.nonstrict_trace
        def scale(self, x):
            return x * getattr(state, "scale", 1)

        def forward(self, x):
            return self.scale(x) + 1

    state = threading.local()
    state.scale = 3
    fast = compile_in_background(Model(), backend="aot_eager")
    assert torch.equal(rounds(3, lambda: fast(X)), X * 3 + 1)
    assert "allow_in_graph" in inline_reasons()[0]


def test_a_librarys_constant_function_is_called_in_the_background():
    transformers = pytest.importorskip("transformers")
    is_new, backend = transformers.utils.import_utils.is_torch_greater_or_equal, in_the_background()
    fast = compile_in_background(lambda x: x * is_new("2.0"), backend=backend, fullgraph=True)
    assert torch.equal(rounds(2, lambda: fast(X)), X)
    backend.expect(compiles=1, runs=1)


def test_a_compile_is_not_taken_for_a_victim_of_a_seed(held):
    before = torchfix_fx.report()["counts"].get("seed-set", 0)
    compile_in_background(double, backend=held)(X)
    wait(held.began)
    torch.manual_seed(12345)
    assert torchfix_fx.report()["counts"].get("seed-set", 0) == before


def test_the_compile_reads_no_gradient(monkeypatch):
    """zero_grad() may be freeing it."""
    model, backend, readers = torch.nn.Linear(3, 3), in_the_background("aot_eager"), []
    stock = torch._C.TensorBase.grad

    def read(parameter):
        if parameter is model.weight:
            readers.append(threading.current_thread())
        return stock.__get__(parameter)

    monkeypatch.setattr(torch.nn.Parameter, "grad", property(read, stock.__set__), raising=False)
    fast = compile_in_background(lambda x: model(x).sum(), backend=backend)
    rounds(2, lambda: fast(X).backward())
    backend.expect(compiles=1, runs=1)
    assert torch.equal(model.weight.grad, X.sum(0).expand(3, 3) * 2)
    assert set(readers) == {threading.main_thread()}


def test_a_function_that_reads_a_gradient_is_compiled_in_the_call(inline_reasons):
    weight, backend = torch.ones(3, requires_grad=True), Backend()
    weight.grad = torch.full((3,), 2.0)
    fast = compile_in_background(lambda x: x * weight.grad, backend=backend)
    assert torch.equal(rounds(2, lambda: fast(X)), X * 2)
    backend.expect(compiles=1, runs=1)
    assert "gradient" in inline_reasons()[0]


def test_freeing_a_functions_cache_during_its_compile(held):
    def triple(x):
        return x * 3

    fast = compile_in_background(triple, backend=held, dynamic=False)
    held.resume.set()
    rounds(2, lambda: fast(X))
    held.began.clear(), held.resume.clear()
    fast(X[:1])
    wait(held.began)
    torch._dynamo.reset_code(triple.__code__)
    assert torch._dynamo.eval_frame._debug_get_cache_entry_list(triple.__code__), "the compile is using them"
    assert torch.equal(fast(X), X * 3)
    held.expect(compiles=2, runs=1)
    held.resume.set()
    settle()
    assert torch.equal(rounds(2, lambda: fast(X)), X * 3) and len(held.runs) > 1


needs_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


@needs_a_gpu
def test_a_training_step_on_a_side_stream_of_a_gpu():
    model, stream, seen = torch.nn.Linear(3, 3).cuda(), torch.cuda.Stream(), []
    backend = Backend("inductor", on_compile=lambda: seen.append(torch.cuda.current_stream()))
    fast, x = compile_in_background(lambda x: model(x).float().sin().sum(), backend=backend), X.cuda()
    state = torch.cuda.get_rng_state()
    torch.cuda.synchronize()

    def step():
        with torch.cuda.stream(stream), torch.autocast("cuda", dtype=torch.bfloat16):
            return torch.autograd.grad(fast(x), model.weight)[0].cpu()

    torch.testing.assert_close(rounds(1, step), rounds(1, step), rtol=0.05, atol=0.05)
    backend.expect(compiles=1, runs=1)
    assert seen == [stream] and torch.equal(state, torch.cuda.get_rng_state())


@needs_a_gpu
def test_cuda_graphs_are_compiled_in_the_call(inline_reasons):
    fast = compile_in_background(double, mode="reduce-overhead")
    for _ in range(4):
        assert torch.equal(fast(X.cuda()).cpu(), X * 2)
    assert "CUDA graphs" in inline_reasons()[0]


@needs_a_gpu
def test_flex_attention_builds_no_dense_matrix_on_a_gpu():
    length = 16384
    query = torch.randn(1, 1, length, 64, device="cuda", dtype=torch.float16, requires_grad=True)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    compile_in_background(lambda q: flex_attention(q, q, q) + 1)(query).sum().backward()
    assert torch.cuda.max_memory_allocated() - before < length * length * 2
