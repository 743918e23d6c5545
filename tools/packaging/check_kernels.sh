#!/usr/bin/env bash
# Installs deeptlf-kernels as users do, outside the checkout, and runs the README's code each time:
# a wheel built from the sdist, then the last commit through git, with an nvcc that is too old.
#   check_kernels.sh BIN
source "$(dirname "$0")/scratch.sh"
sed -n '/^```python$/,/^```$/{/^```/!p}' "$checkout/README.md" >readme.py

try() {
  env/bin/python -m deeptlf_kernels | tee report
  grep -q "built $1 CUDA" report
  env/bin/python readme.py
}

# The build's own environment has no PyTorch, so the back end has to ask for one.
echo torch==2.13.0 >constraints
PIP_CONSTRAINT=$PWD/constraints quietly "$bin/python" -m build --outdir dist source
"$bin/python" -m venv env
install torch==2.13.0 dist/*.whl
ls env/lib/python*/site-packages/deeptlf_{kernels,runtime}/py.typed >/dev/null
cuda=$(command -v nvcc >/dev/null && echo with || echo without)
try "$cuda"

# The same wheel, on the developer's PyTorch.
install --no-deps --target elsewhere dist/*.whl
PYTHONPATH=elsewhere "$bin/python" -m deeptlf_kernels

printf '#!/bin/sh\necho "Cuda compilation tools, release 11.8, V11.8.89"\n' >old-nvcc
chmod +x old-nvcc
CUDACXX=$PWD/old-nvcc quietly install -vv --force-reinstall --no-deps "git+file://$checkout"
grep "No CUDA kernels: nvcc is release 11.8" log
try without
