"""Times a model at each workspace cap, beside torch. The same as `convtune bench`."""

import sys

from convtune._cli import main

if __name__ == "__main__":
    sys.exit(main(["bench", *sys.argv[1:]]))
