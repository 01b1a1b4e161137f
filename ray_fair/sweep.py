"""`python -m ray_fair.sweep`, the form of `ray-fair sweep` that `ray job submit` runs."""

import sys

from ray_fair.cli import main

if __name__ == "__main__":
    sys.exit(main(["sweep", *sys.argv[1:]]))
