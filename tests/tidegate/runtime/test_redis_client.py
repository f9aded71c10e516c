"""Redis URLs."""

import pytest

from tidegate.runtime.redis_client import connect


@pytest.mark.parametrize("url", ["rediss://host", "rediss+sentinel://host/service"])
@pytest.mark.parametrize(("text", "value"), [("false", False), ("0", False), ("true", True)])
def test_a_tls_switch_means_what_it_says(url, text, value):
    pool = connect(f"{url}?ssl_check_hostname={text}", timeout=1).connection_pool
    assert pool.connection_kwargs["ssl_check_hostname"] is value
