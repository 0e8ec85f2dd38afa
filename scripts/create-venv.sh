#!/bin/sh
# Usage: create-venv.sh DIRECTORY
# Ensure that DIRECTORY is a virtual environment of the Python version in .python-version. The interpreter comes from
# $PYTHON or PATH, or else is installed through uv. An environment of another version is rebuilt.
set -eu

venv_directory=$(readlink -f "$1")
version=$(cat "$(dirname "$0")/../.python-version")

# This runs the interpreter, because a pyenv shim exists for inactive versions, and Debian packages ensurepip separately.
is_usable_python() {
    "$1" -c "import ensurepip, sys; sys.exit('%d.%d' % sys.version_info[:2] != '$version')" 2>/dev/null
}

find_path_python() {
    for candidate in "${PYTHON:-python$version}" "python$version" python3 python; do
        is_usable_python "$candidate" && echo "$candidate" && return
    done
    return 1
}

install_uv_python() {
    uv=$(command -v uv) || {
        python3 -m venv "$scratch_directory/uv" && "$scratch_directory/uv/bin/pip" install --quiet uv || return 1
        uv="$scratch_directory/uv/bin/uv"
    } >&2
    "$uv" python install --no-bin "$version" >&2 && "$uv" python find --managed-python --system "$version"
}

if is_usable_python "$venv_directory/bin/python"; then
    [ -x "$venv_directory/bin/pip" ] || "$venv_directory/bin/python" -m ensurepip --default-pip
    exit 0
fi
if [ ! -e "$venv_directory/pyvenv.cfg" ] && [ -n "$(ls -A "$venv_directory" 2>/dev/null)" ]; then
    echo "$venv_directory exists and is not a virtual environment. Move it, and run make again." >&2
    exit 1
fi

scratch_directory=$(mktemp -d)
trap 'rm -rf "$scratch_directory"' EXIT

if ! python=$(find_path_python); then
    echo "Python $version is not on PATH. Installing it through uv."
    if ! python=$(install_uv_python 2>"$scratch_directory/log"); then
        echo "porelab needs Python $version, and uv could not install it ($(tail -n 1 "$scratch_directory/log"))." \
            "Install Python $version with its venv module, put python$version on PATH, and run make again." >&2
        exit 1
    fi
fi
if [ -e "$venv_directory/pyvenv.cfg" ]; then
    echo "Rebuilding $venv_directory with Python $version. For V100 GPUs, run 'make install-v100' afterwards."
fi
"$python" -m venv --clear "$venv_directory"
