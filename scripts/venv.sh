# Sourced by the other scripts: goes to the project's root, and makes and fills .venv unless it is up to date.
cd "$(dirname "${BASH_SOURCE[0]}")/.."

if ! cmp -s pyproject.toml .venv/installed.toml; then
  if [ ! -x .venv/bin/pip ]; then
    python="${PYTHON:-python3}"
    if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
      echo "moedist needs Python 3.11 or later, and '$python' is not; set PYTHON to one that is" >&2
      exit 1
    fi
    "$python" -m venv .venv
  fi
  echo "Installing moedist into .venv; torch is a download of several GB" >&2
  .venv/bin/python -m pip install --quiet --editable '.[dev]'
  cp pyproject.toml .venv/installed.toml
fi
export PATH="$PWD/.venv/bin:$PATH"
