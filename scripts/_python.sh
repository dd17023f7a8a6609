# Sourced by the other scripts. `choose_python [EXTRA]` sets $python to the current Python if that
# has what the project (and the extra) needs, and otherwise to that of .venv, which it sets up.

cd "$(dirname "${BASH_SOURCE[0]}")/.."

has_nvidia_gpu() { nvidia-smi -L >/dev/null 2>&1; }

choose_python() {
  local extra=${1:-} base
  base=$(command -v python3 || command -v python) || { echo "Install Python 3.11 or later." >&2; exit 1; }
  for python in "$base" .venv/bin/python; do
    if "$python" scripts/has_requirements.py $extra 2>/dev/null; then return; fi
  done
  "$base" -c 'import sys; sys.exit(sys.version_info < (3, 11) and "hopper-gemm needs Python 3.11 or later.")'
  echo "Setting up .venv. This takes a few minutes, once." >&2
  "$base" -m venv .venv
  python=.venv/bin/python
  # Without a GPU any torch will do, so take the release that the tests are known to pass with.
  has_nvidia_gpu || "$python" -m pip install --quiet torch==2.13.0
  "$python" -m pip install --quiet --editable ".${extra:+[$extra]}"
}
