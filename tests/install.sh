#!/usr/bin/env bash
# Installs the package outside the checkout, from a wheel and from a git URL, and runs the demo
# recipe with each. Arguments are overrides; without any, the run is cut to two steps.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
[ $# -gt 0 ] || set -- train.steps=2 eval.limit=4 eval.samples=1
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

"$checkout/.venv/bin/pip" wheel --quiet --no-deps --wheel-dir dist "$checkout"
"${PYTHON:-python3}" -m venv env
for source in dist/*.whl "git+file://$checkout"; do
    echo "== $source"
    env/bin/pip install --quiet --constraint "$checkout/constraints.txt" "$source"
    timeout 600 env/bin/tailrace train demo run.dir=run "$@"
    test -s run/final/model.safetensors
    rm -r run
    env/bin/pip uninstall --quiet --yes tailrace
done
