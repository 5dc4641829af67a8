#!/usr/bin/env bash
# usage: install.sh sglang|vllm VERSION FOLDER
# Builds an environment in which the makers' unedited wheel serves on a CPU. See docs/engines.md.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
server=$1 version=$2 folder=$3

"${PYTHON:-python3}" -m venv "$folder"
# Without dependencies, since the servers ask for CUDA libraries.
"$folder/bin/pip" install --quiet --no-compile --no-deps \
    torch==2.13.0 torchvision==0.28.0 "$server==$version" --requirement "$here/$server/requirements.txt"
packages=$("$folder/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
cp "$here/cpu_imports.py" "$here/$server"/*.py "$packages"
echo "import cpu_imports" > "$packages/cpu_imports.pth"
if ! "$folder/bin/python" -c 'import torch; assert not torch.version.cuda' 2>/dev/null; then
    echo "error: pip took a CUDA build of torch; set PIP_EXTRA_INDEX_URL to PyTorch's CPU index" >&2
    exit 1
fi
echo "Set engine.kind=$server engine.python=$folder/bin/python"
