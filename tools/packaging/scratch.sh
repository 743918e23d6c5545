# Sourced by the scripts beside it, whose first argument is the folder of the developer's Python.
# Moves to an empty folder, with a copy of the checkout in source/ and nothing built.
set -euo pipefail
checkout=$(git rev-parse --show-toplevel)
bin=$(cd "$1" && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
mkdir "$scratch/source"
git -C "$checkout" ls-files -z --cached --others --exclude-standard |
  tar -c -C "$checkout" --null --ignore-failed-read -T - | tar -x -C "$scratch/source"
cd "$scratch"
unset PYTHONPATH

install() { env/bin/python -m pip install -q --no-compile "$@"; }
quietly() { "$@" >log 2>&1 || { cat log; return 1; }; }
