"""The command line, killed when it has written half of its second cache segment."""

import os
import signal
import sys
from pathlib import Path

from finback.cli.main import main


def rename_once(rename=Path.rename):
    def renamed(path, target):
        if any(path.parent.glob("*.safetensors")):
            os.truncate(path, path.stat().st_size // 2)
            os.kill(os.getpid(), signal.SIGKILL)
        return rename(path, target)

    return renamed


if __name__ == "__main__":
    Path.rename = rename_once()
    sys.exit(main(sys.argv[1:]))
