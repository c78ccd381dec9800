import pytest

from sim.rig import fresh_rig


@pytest.fixture
def rig():
    with fresh_rig() as rig:
        yield rig
