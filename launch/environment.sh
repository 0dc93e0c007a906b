# Sourced by the other scripts: installs the project into .venv where that is missing or out of date, and activates it.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
unset PYTHONDONTWRITEBYTECODE # without bytecode, every start compiles torch, Megatron and vLLM again

find_python() {
    local candidate
    for candidate in ${PYTHON:-} python3.12 python3 "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.12*/bin/python3.12; do
        if "$candidate" -c 'import sys; sys.exit(sys.version_info[:2] != (3, 12))' 2>/dev/null; then
            "$candidate" -c 'import sys; print(sys.executable)'
            return
        fi
    done
    echo 3.12 # uv looks further, and downloads it where it can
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
    [ -x "$root/.venv/bin/python" ] || "$uv" venv --quiet --python "$(find_python)" "$root/.venv" || {
        echo "Python 3.12 was not found. Install it, or name it: PYTHON=/path/to/python3.12 $0" >&2
        exit 2
    }
    "$uv" pip install --python "$root/.venv/bin/python" --editable "$root[dev]"
    cp "$root/pyproject.toml" "$root/.venv/installed.toml"
fi
export PATH="$root/.venv/bin:$PATH"
