#!/bin/bash
# The GPU check on a box with no network, from the archive that `make gpu-check-offline` wrote.
#
#     [PYTHON=python3.12] [OUT=FOLDER] ./run.sh [the flags of make gpu-check]
#
# It installs nothing outside its own folder. The report, and an engine that it compiled, go to OUT.
set -euo pipefail
here=$(dirname "$(realpath "$0")")
python=${PYTHON:-python3}
out=$(realpath -m "${OUT:-$here/out}")
lib=$here/site/llama_cpp/lib
# shellcheck source=/dev/null
source "$here/packed.env"
mkdir -p "$out"

export PYTHONPATH=$here/tree:$here/site XDG_CACHE_HOME=$here/cache
# Every daemon starts three processes, each two or three times slower without bytecode.
export PYTHONPYCACHEPREFIX=$here/cache/bytecode
unset PYTHONDONTWRITEBYTECODE LLAMA_CPP_LIB_PATH

# A wheel is a zip file, so neither pip nor venv is needed.
"$python" - "$here" "${packed_python:?}" "${packed_left_out:-}" <<'PYTHON'
import importlib.metadata, pathlib, sys, zipfile

here, packed, left_out = pathlib.Path(sys.argv[1]), sys.argv[2], sys.argv[3].split()
if "{}.{}".format(*sys.version_info) != packed:
    sys.exit(
        f"This was packed for Python {packed}, and {sys.executable} is {sys.version.split()[0]}. "
        "Name another in PYTHON, or pack it again with --python."
    )
missing = [name for name in left_out if not any(importlib.metadata.distributions(name=name))]
if missing:
    sys.exit(f"{sys.executable} lacks {', '.join(missing)}. Pack it again, with less in --without.")
for wheel in sorted(here.glob("wheels/*.whl")):
    zipfile.ZipFile(wheel).extractall(here / "site")
    wheel.unlink()
PYTHON

if [ -e "$here/engine.tar.xz" ]; then
    mkdir -p "$lib"
    tar -C "$lib" --no-same-owner -xf "$here/engine.tar.xz"
    # It may have been linked against a CUDA toolkit in another place.
    if ldd "$lib"/libggml-cuda.so 2> /dev/null | grep 'not found' > /dev/null; then
        export LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}${CUDA_HOME:-/usr/local/cuda}/lib64
    fi
else
    if ! ENGINE_SOURCE=$here/source.tar.gz "$python" -m homeserve engine install "${packed_engine:?}" --rpc; then
        find "$here/cache" -name compile.log -exec cp {} "$out" \;
        exit 1
    fi
    XZ_OPT='-T0 -3' tar -C "$lib" -cJf "$out/engine.tar.xz" .
    echo "To skip the compile next time, pack with --built $out/engine.tar.xz" >&2
fi

exec "$python" -P -m benchmarks.gpu_check --report "$out/gpu-check.md" "$@"
