"""Each process of a deployment reports. The servers listen on loopback."""

import json
import os
import re
import sys

import pytest

from torchfix_fx.isolation import gil

RANK = """
    import torch, torch.distributed as distributed
    distributed.init_process_group("gloo")
    for _ in range(distributed.get_rank() + 1):
        torch.fx.symbolic_trace(lambda x: x)
    distributed.barrier()
    distributed.destroy_process_group()
"""
TORCHRUN = ["torchrun", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
TORCHRUN += ["--local-addr=127.0.0.1"]
APP = """
    import os, torch
    def work(worker=None):
        torch.fx.symbolic_trace(lambda x: x)
        open(f"ready.{os.getpid()}", "w").close()
    post_worker_init = work
    def wsgi(request, respond):
        pass
    async def asgi(scope, receive, send):
        await receive()
        work()
        await send({"type": "lifespan.startup.complete"})
        await receive()
        await send({"type": "lifespan.shutdown.complete"})
"""
SERVERS = {
    "uvicorn": "app:asgi --host 127.0.0.1 --port 0 --workers 2 --timeout-worker-healthcheck 90",
    "gunicorn": "app:wsgi --bind 127.0.0.1:0 --workers 2 --preload --config app.py",
}


def read(path):
    return json.loads(path.read_text())


def test_torchrun_under_run(script, command, tmp_path):
    outputs = ["--json", "r.{pid}.json", "--trace", "trace.json"]
    text = command("run", *outputs, *TORCHRUN, script(RANK), GLOO_SOCKET_IFNAME="lo").stderr
    assert re.findall(r"process \d+, rank (\d): (\d) trace", text) == [("0", "1"), ("1", "2")]
    reports = map(read, tmp_path.glob("r.*.json"))
    assert {each["rank"]: each["counts"]["trace"] for each in reports} == {None: 0, 0: 1, 1: 2}
    events = read(tmp_path / "trace.json")["traceEvents"]
    groups = {each["pid"]: each["args"]["name"][-6:] for each in events if each["name"] == "process_name"}
    traces = sorted(groups[each["pid"]] for each in events if each["name"] == "trace")
    assert traces == ["rank 0", "rank 1", "rank 1"]


def test_run_under_torchrun(script, start, tmp_path):
    arguments = ["-m", "--", "torchfix_fx", "run", "--json", "r.json", script(RANK)]
    launcher = start(*TORCHRUN, *arguments, GLOO_SOCKET_IFNAME="lo")
    errors = launcher.communicate(timeout=200)[1]
    assert launcher.returncode == 0, errors
    assert [read(tmp_path / name)["counts"]["trace"] for name in ("r.json", "r.rank1.json")] == [1, 2]


@pytest.mark.parametrize("server", SERVERS)
def test_a_servers_workers(server, script, start, eventually, tmp_path):
    pytest.importorskip(server)
    script(APP, "app.py")
    arguments = ["run", "--json", "all.json", server, *SERVERS[server].split()]
    process = start("torchfix-fx", *arguments, TORCHFIX_FX_REPORT="own.json", HOME=str(tmp_path))
    eventually(lambda: len(list(tmp_path.glob("ready.*"))) == 2)
    workers = {int(path.suffix[1:]) for path in tmp_path.glob("ready.*")}
    process.terminate()
    text = process.communicate(timeout=100)[1]
    assert {each["pid"] for each in read(tmp_path / "all.json")["findings"]} == workers
    for pid in workers:
        assert f"process {pid}: 1 trace" in text
        assert read(tmp_path / f"own.{pid}.json")["counts"]["trace"] == 1


@pytest.mark.parametrize(
    "mishap",
    [
        pytest.param("os.setuid(65534)", marks=pytest.mark.skipif(os.getuid() != 0, reason="needs root")),
        "shutil.rmtree(next(Path('temporary').glob('torchfix-fx-*')))",
        "mock.patch('torch.distributed.get_rank').start(), mock.patch('torch.distributed.is_initialized').start()",
        "mock.patch('pathlib.Path.write_text').start(), mock.patch('os.replace').start()",
    ],
)
def test_a_finding_gets_out_whatever_the_program_does_first(mishap, script, command, tmp_path):
    code = f"""
        import os, shutil, time, torch
        from pathlib import Path
        from unittest import mock
        torch.fx.symbolic_trace(torch.nn.Tanh())
        {mishap}
        time.sleep(1)
        torch.fx.symbolic_trace(torch.nn.Tanh())
    """
    (tmp_path / "temporary").mkdir()
    variables = {"TMPDIR": str(tmp_path / "temporary")} if "rmtree" in mishap else {}
    report = json.loads(command("run", "--json", "-", script(code), **variables).stdout)
    assert report["counts"]["trace"] == 2 and not report["failed_patches"]


def test_a_child_can_use_a_module_that_was_being_patched_at_the_fork(python):
    python("""
    import os, torch, torch._dynamo
    from torchfix_fx import hook
    from torchfix_fx.check.harness import beside

    def import_as_a_compile_does(pause):
        stock = hook._tell_engine
        hook._tell_engine = lambda: (stock(), pause())
        hook.watch(["wsgiref.validate"])
        with torch._dynamo.convert_frame.compile_lock:
            import wsgiref.validate

    with beside(import_as_a_compile_does):
        if os.fork() == 0:
            import wsgiref.validate
            os._exit(not hasattr(wsgiref, "validate"))
        assert os.wait()[1] == 0
    """)


def test_a_child_can_use_inductors_pool(python):
    program = """
    import os, torch
    from torch._inductor.async_compile import AsyncCompile
    AsyncCompile.pool().submit(int).result(60)
    if os.fork() == 0:
        os._exit(AsyncCompile.pool().submit(int).result(60))
    assert os.wait()[1] == 0
    """
    python(program, TORCHINDUCTOR_COMPILE_THREADS="2")


@pytest.mark.skipif(not gil.is_on(), reason="it keeps the GIL from the lock's next holder")
def test_a_child_can_take_a_compile_lock_that_was_changing_hands(python):
    python("""
    import os, sys, threading, time, torch, torch._dynamo
    from torchfix_fx.check.harness import Task
    lock, deadline = torch._dynamo.convert_frame.compile_lock, time.monotonic() + 60

    def take():
        lock.acquire()

    sys.setswitchinterval(100)
    with lock:
        Task(take).wait_until_inside("take")
    while lock.acquire(blocking=False):
        lock.release()
        assert time.monotonic() < deadline
    # The waiter has the lock, but needs the GIL to put its name on it.
    assert "owner=0 " in repr(lock)
    if os.fork() == 0:
        os._exit(not lock.acquire(timeout=10))
    assert os.wait()[1] == 0
    """)


def test_a_child_collects_garbage_if_another_thread_had_paused_that(python):
    python("""
    import gc, os, torch
    from torchfix_fx.check.harness import beside
    from torchfix_fx.editing.collector import collector_paused

    def pause_the_collector(pause):
        with collector_paused(), collector_paused():
            pause()

    threshold = gc.get_threshold()
    with beside(pause_the_collector):
        if os.fork() == 0:
            os._exit(gc.get_threshold() != threshold)
        assert os.wait()[1] == 0
    """)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_child_forked_during_a_compile_shares_its_parents_heap(python):
    python("""
    import gc, os, re, torch
    from pathlib import Path
    from torchfix_fx.check.harness import beside
    from torchfix_fx.check.scenarios import activities

    gc.disable()
    rows = [[number] for number in range(1_000_000)]
    with beside(activities.compile_backend):
        if os.fork() == 0:
            copied_kb = int(re.search("Private_Dirty: +([0-9]+)", Path("/proc/self/smaps_rollup").read_text())[1])
            os._exit(copied_kb > 30_000)
        assert os.wait()[1] == 0
    """)
