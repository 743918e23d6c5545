import functools

import pytest

from tests.kernels.cuda.host import Host


@pytest.fixture(scope="session")
def hosts():
    """One driver for each target, built and started when a test first needs it."""
    started = []

    @functools.cache
    def start(target):
        started.append(Host(target))
        return started[-1]

    yield start
    assert not "".join([host.close() for host in started])


@pytest.fixture
def host(hosts, target):
    host = hosts(target)
    host.reset()
    # A result that depends on the order of threads then shows under one sanitizer or the other.
    host.device["reversed"] = target == "cuda-thread"
    return host
