# Sourced by run and test. `ensure EXTRAS NAME [PIP_FLAG]` makes .venv and installs the project, again if
# pyproject.toml changed.
root=$(cd "$(dirname "$0")/.." && pwd)
venv=$root/.venv

ensure() {
    stamp=$venv/installed-$2.toml
    cmp -s "$root/pyproject.toml" "$stamp" && return
    echo "setting up $venv" >&2
    if [ ! -x "$venv/bin/python" ]; then
        "${PYTHON:-python3}" -c 'import sys; sys.exit(sys.version_info < (3, 11) and "npgpt needs Python 3.11 or newer; name one in PYTHON")'
        "${PYTHON:-python3}" -m venv "$venv"
    fi
    "$venv/bin/python" -m pip install --quiet --quiet ${3:-} --editable "$root$1" >&2 </dev/null
    cp "$root/pyproject.toml" "$stamp"
}
