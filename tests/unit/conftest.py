from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def on():
    """on(1, work) runs work() on the second of three lasting threads, and returns its result."""
    pools = [ThreadPoolExecutor(1) for _ in range(3)]
    yield lambda thread, work, *args: pools[thread].submit(work, *args).result(30)
    for pool in pools:
        pool.shutdown(wait=False)
