import pytest

from tests.serving.scripted import Scripted


@pytest.fixture(scope="module")
def scripted():
    yield (server := Scripted())
    server.close()
