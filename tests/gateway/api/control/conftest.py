import pytest


@pytest.fixture(scope="module")
def started(module_fleet):
    return module_fleet.start()


@pytest.fixture
def gateway(started):
    """Each test leaves it awake and ready, with no update open."""
    yield started.gateway
    started.gateway.call("/cancel_weight_update")
    started.gateway.call("/wake_up")
    started.wait_ready(1)
