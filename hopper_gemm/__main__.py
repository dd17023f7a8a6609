"""`python -m hopper_gemm` is the `hopper-gemm` command."""

import sys

from hopper_gemm.bench.cli import main

if __name__ == "__main__":
    sys.exit(main())
