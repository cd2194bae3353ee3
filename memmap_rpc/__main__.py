import sys

from memmap_rpc._cli import main

if __name__ == "__main__":
    sys.exit(main())
