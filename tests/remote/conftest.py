from contextlib import closing

import pytest

from support.cluster import Nodes


@pytest.fixture
def nodes(tmp_path):
    with closing(Nodes(tmp_path)) as nodes:
        yield nodes
