import pytest
import torch

from tests.release.support import unpack_fixtures


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """Work in a folder that holds this test's own copy of the files that the release wrote."""
    monkeypatch.chdir(unpack_fixtures(tmp_path))
    return tmp_path


@pytest.fixture(autouse=True)
def one_thread():
    """Use one torch thread, and restore the count afterwards, because some commands set it for the whole process."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
