import pytest

from tests.compatibility.release import CHECKOUT, install_release


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    return install_release(tmp_path_factory.mktemp("release"))


@pytest.fixture(scope="session")
def versions(release):
    return {"old": release, "new": CHECKOUT}
