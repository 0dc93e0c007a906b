"""`python -m hybrid_grpo`, the form that torchrun takes."""

import sys

from hybrid_grpo.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
