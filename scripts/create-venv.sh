#!/bin/sh
# Usage: create-venv.sh DIRECTORY [PYTHON]
# Creates a virtual environment with the Python of .python-version, whichever version `python3` is.
set -eu
directory=$1
version=$(cat .python-version)

has_version() {
    [ "$("$1" -c 'import sys; print("%d.%d" % sys.version_info[:2])' 2>/dev/null)" = "$version" ]
}

if [ $# -gt 1 ]; then
    shift
elif has_version "$directory/bin/python"; then
    exit 0
else
    set -- "python$version" python3 python \
        "$(uv python find "$version" 2>/dev/null || true)" \
        "$(pyenv prefix "$version" 2>/dev/null || true)/bin/python"
fi
for python in "$@"; do
    if has_version "$python"; then
        # venv would keep the links of an environment that another version made.
        [ ! -f "$directory/pyvenv.cfg" ] || rm -f "$directory"/bin/python*
        exec "$python" -m venv "$directory"
    fi
done
echo "caabench needs Python $version: run \`uv python install $version\` or get it from python.org, then try again." >&2
exit 1
