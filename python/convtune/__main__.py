import sys

from convtune._cli import main

if __name__ == "__main__":
    sys.exit(main())
