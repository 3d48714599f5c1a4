"""`python -m finback` is the `finback` command."""

import sys

from finback.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
