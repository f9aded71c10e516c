import pytest

from tests.gateway.cli.serving import servers


@pytest.fixture
def serve(tmp_path, tiny):
    yield from servers(tmp_path, tiny)
