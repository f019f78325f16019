import sys

from forerun.cli import main

if __name__ == "__main__":  # the server's worker processes import this too
    sys.exit(main())
