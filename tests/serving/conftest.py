import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def client():
    """Return a function that connects openpi's client. It pins NumPy below 2, so `make assets` installs it apart."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(sys.prefix, "var", "openpi-client"))
        patch.setenv("no_proxy", "127.0.0.1")
        module = pytest.importorskip("openpi_client.websocket_client_policy", reason="run `make assets`")
        yield lambda port, **options: module.WebsocketClientPolicy("127.0.0.1", port, **options)
