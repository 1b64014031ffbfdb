"""`python -m stagewise` is the `stagewise` command."""

import sys

from stagewise.cli import main

if __name__ == "__main__":
    sys.exit(main())
