# Sourced by the other scripts: makes .venv if needed, installs the project, and sets $root.
# The first argument names the extras to install, if any.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

find_python() {
  local python
  for python in ${PYTHON:-python3 python3.14 python3.13 python3.12 python3.11}; do
    if "$python" -I -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
      echo "$python"
      return
    fi
  done
  echo "pdloop: Python 3.11 or later is needed; install it, or name it in PYTHON" >&2
  return 1
}

pip_install() {
  PYTHONWARNINGS=ignore "$root/.venv/bin/python" -P -m pip install --quiet \
    --constraint "$root/constraints.txt" "$@" >&2
}

install() {
  local extras=$1 wanted python
  wanted=$({ echo "$root"; cat "$root/pyproject.toml" "$root/constraints.txt" "${BASH_SOURCE[0]}"; } | sha256sum)
  # An install with extras also serves a script that needs none, and dev has them all.
  if grep -qsxF -- "$wanted" "$root/.venv/installed-$extras"* "$root/.venv/installed-dev"; then
    return
  fi
  if ! "$root/.venv/bin/python" -P -m pip --version >/dev/null 2>&1; then
    python=$(find_python)
    "$python" -P -m venv "$root/.venv"
  fi
  echo "Installing pdloop into $root/.venv; the first time takes a few minutes." >&2
  pip_install pip # which takes half as long as the one that comes with Python 3.11
  pip_install --editable "$root${extras:+[$extras]}"
  # Python looks for an editable package last, so a folder named pdloop beside a script would win.
  echo "$root" >"$("$root/.venv/bin/python" -I -c 'import site; print(site.getsitepackages()[0])')/pdloop.pth"
  if [ "$extras" = dev ]; then # the kernels are also tested with the lowest Triton that is allowed
    PYTHONWARNINGS=ignore "$root/.venv/bin/python" -P -m pip install --quiet --no-deps --upgrade \
      --target "$root/.venv/lowest-triton" \
      "$(sed -n 's/.*"triton>=\([0-9.]*\)".*/triton==\1/p' "$root/pyproject.toml")" >&2
  fi
  echo "$wanted" >"$root/.venv/installed-$extras"
}

if [ "$(uname -s)" != Linux ]; then
  echo "pdloop: NIXL runs only on Linux; use a Linux machine or container" >&2
  exit 1
fi
install "$1"
