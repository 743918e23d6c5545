import functools

import pytest

from tests.cuda.host import Host


@pytest.fixture(scope="session")
def hosts():
    """One driver for each back end, built and started when a test first needs it."""
    started = []

    @functools.cache
    def start(backend):
        started.append(Host(backend))
        return started[-1]

    yield start
    assert not "".join([host.close() for host in started])


@pytest.fixture
def host(hosts, backend):
    host = hosts(backend)
    host.reset()
    # A result that depends on the order of threads then shows under one sanitizer or the other.
    host.device["reversed"] = backend == "cuda-thread"
    return host
