import subprocess
import sys

from hybrid_grpo.cli.main import COMMANDS

SLOW = {"torch", "transformers", "datasets", "megatron", "vllm", "triton", "sympy"}  # each takes half a second or more
CODE = """
import contextlib, sys
from hybrid_grpo.cli.main import main
for command in sys.argv[1:]:
    with contextlib.suppress(SystemExit):
        main([*command.split(), "--help"])
print(*sys.modules, file=sys.stderr)
"""


def imported_by_help(*commands):
    result = subprocess.run([sys.executable, "-c", CODE, *commands], capture_output=True, text=True, check=True)
    assert result.stdout.count("usage:") == len(commands)
    return {name.partition(".")[0] for name in result.stderr.split()}


def test_help_imports_nothing_slow():
    assert not imported_by_help("") & (SLOW | {"pydantic", "numpy"})
    assert not imported_by_help(*COMMANDS) & SLOW
