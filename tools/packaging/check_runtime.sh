#!/usr/bin/env bash
# Installs deeptlf-runtime in a bare environment, in each way that users do, and serves each
# library's file there: from the folder, from the last commit through git, and from `make wheel`.
#   check_runtime.sh BIN
source "$(dirname "$0")/scratch.sh"
mkdir models
"$bin/python" source/tools/packaging/write_models.py models

try() {
  echo "deeptlf-runtime from $1"
  env/bin/python -m pip uninstall -qq -y deeptlf-runtime
  env/bin/python -m pip install -q "$1"
  env/bin/python source/tools/packaging/serve_models.py models
}

"$bin/python" -m venv env
try ./source/runtime
try "git+file://$checkout#subdirectory=runtime"
try "$checkout"/dist/deeptlf_runtime-*.whl
