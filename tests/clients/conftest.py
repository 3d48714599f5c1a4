"""Other people's programs, as `make test-clients` installs them. None runs with a way out."""

import socket
import subprocess
import sys
from pathlib import Path

import pytest

INSTALLED = Path(sys.prefix) / "clients"
PATIENCE = 600  # seconds; these programs start slowly on a loaded machine


@pytest.fixture
def run(tmp_path):
    """Runs a program in `tmp_path`, with an empty home and only the variables that it is given."""
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.skip("needs a network that has only loopback: use `make test-clients`")
    home = tmp_path / "home"
    home.mkdir()

    def run(program, *arguments, folder=tmp_path, **variables):
        done = subprocess.run(
            [INSTALLED / program, *map(str, arguments)],
            cwd=folder,
            env={"HOME": str(home), "PATH": "/usr/local/bin:/usr/bin:/bin", **variables},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run
