# Sourced by the other scripts: installs the project into .venv where that is missing or out of date, and activates it.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
unset PYTHONDONTWRITEBYTECODE # without bytecode, every start compiles torch, Megatron and vLLM again

# Prints the Python 3.12 that PYTHON names, or else the first that has its headers, which Triton needs on a GPU.
find_python() {
    local candidate found
    local is_312='import sys; sys.exit(1) if sys.version_info[:2] != (3, 12) else print(sys.executable)'
    local has_headers='import os, sysconfig as s; os.stat(s.get_path("include", "posix_prefix") + "/Python.h")'
    for candidate in "${PYTHON:-}" python3.12 python3 "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.12*/bin/python3.12; do
        found=$("$candidate" -c "$is_312" 2>/dev/null) || continue
        if [ "$candidate" = "${PYTHON:-}" ] || "$candidate" -c "$has_headers" 2>/dev/null; then
            echo "$found"
            return
        fi
    done
    return 1
}

make_venv() {
    local python
    if python=$(find_python); then
        "$uv" venv --quiet --python "$python" "$root/.venv"
        return
    fi
    # uv's own builds have the headers. Where it can't download one, any Python 3.12 still runs on the CPU.
    UV_PYTHON_PREFERENCE=only-managed "$uv" venv --quiet --python 3.12 "$root/.venv" 2>/dev/null && return
    "$uv" venv --quiet --python 3.12 "$root/.venv" || return
    echo "Found no Python 3.12 with Python.h. To train on a GPU, install its headers (Debian: python3.12-dev)." >&2
}

find_uv() {
    if uv --version >/dev/null 2>&1; then
        command -v uv
        return
    fi
    [ -x "$root/.tools/bin/uv" ] || python3 -m pip install --quiet --target "$root/.tools" uv >&2 || {
        echo "Could not install uv with pip. Install uv yourself, and run this again." >&2
        return 1
    }
    echo "$root/.tools/bin/uv"
}

if ! cmp -s "$root/pyproject.toml" "$root/.venv/installed.toml"; then
    echo "Installing into $root/.venv (about 10 GB)" >&2
    uv=$(find_uv)
    [ -x "$root/.venv/bin/python" ] || make_venv || {
        echo "Python 3.12 was not found. Install it, or name it: PYTHON=/path/to/python3.12 $0" >&2
        exit 2
    }
    "$uv" pip install --python "$root/.venv/bin/python" --editable "$root[dev]"
    cp "$root/pyproject.toml" "$root/.venv/installed.toml"
fi
export PATH="$root/.venv/bin:$PATH"
