#!/usr/bin/env bash
# Installs the package as users do, outside the checkout, and runs the README's code each time:
# a wheel built from the sdist, then the last commit through git, without nvcc.
# Arguments name further PyTorch releases on which to run the same wheel, such as 2.11.0.
set -euo pipefail
checkout=$(git rev-parse --show-toplevel)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH
sed -n '/^```python$/,/^```$/{/^```/!p}' "$checkout/README.md" >readme.py

install() { env/bin/python -m pip install -q --no-compile "$@"; }
try() {
  env/bin/python -m deeptlf_kernels | tee report
  grep -q "built $1 CUDA" report
  env/bin/python readme.py
}

"$checkout/.venv/bin/python" -m build --outdir dist "$checkout" >build.log 2>&1 ||
  { cat build.log; exit 1; }
"$checkout/.venv/bin/python" -m venv env
# Not the release that the wheel was built against.
install torch==2.13.0 dist/*.whl
test -f env/lib/python*/site-packages/deeptlf_kernels/py.typed
cuda=$(command -v nvcc >/dev/null && echo with || echo without)
try "$cuda"

DEEPTLF_CUDA=0 install --force-reinstall --no-deps "git+file://$checkout"
try without

for release in "$@"; do
  install "torch==$release"
  install --force-reinstall --no-deps dist/*.whl
  try "$cuda"
done
