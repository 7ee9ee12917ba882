#!/bin/bash
# Build the Vulkan engine and run the `gpu` tests on lavapipe, Mesa's software device. It needs no card.
# Needs micromamba and a checkout after `make install`, whose own engine is left alone. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$(realpath "$0")")/.."
home=${XDG_CACHE_HOME:-$HOME/.cache}/homeserve/drills/vulkan
tools=$home/tools

# Debian 12's headers are too old for llama.cpp, so everything comes from conda-forge.
if [ ! -x "$tools/bin/glslc" ]; then
    command -v micromamba > /dev/null || { echo "This drill needs micromamba on the PATH." >&2; exit 1; }
    micromamba create --quiet --yes --prefix "$tools" --override-channels --channel conda-forge \
        libvulkan-headers=1.4.341 libvulkan-loader=1.4.341 shaderc=2026.3 spirv-headers=1.4.350 mesa-lavapipe=26.2
fi

# This shaderc fails on a shader for one optional extension, and lavapipe has use for none of them.
# Denying them all to CMake's feature tests also spares most of the compile.
cat > "$home/glslc" <<'WRAPPER'
#!/bin/sh
for last; do :; done
case $last in */feature-tests/*)
    sed -n 's/^#extension *\([A-Za-z0-9_]*\).*/extension not supported: \1/p' "$last" >&2
    exit 1
esac
exec "$(dirname "$0")/tools/bin/glslc" "$@"
WRAPPER
chmod +x "$home/glslc"

# The system may have no Vulkan loader. The tools' other libraries stay out of the way.
mkdir -p "$home/lib"
ln -sf "$tools/lib/libvulkan.so.1" "$home/lib"
export LD_LIBRARY_PATH=$home/lib
export LLAMA_CPP_LIB_PATH=$home/engine
VK_DRIVER_FILES=$(echo "$tools"/share/vulkan/icd.d/lvp_icd.*.json)
export VK_DRIVER_FILES
export MESA_SHADER_CACHE_DIR=$home/shaders # the first run spends most of its time filling this
export GGML_VK_VISIBLE_DEVICES=0 # or llama.cpp ignores a software device
export GGML_VK_DISABLE_F16=1 GGML_VK_DISABLE_COOPMAT=1 # as llama.cpp's own CI does

echo 'device: auto' > "$home/config.yaml"
CMAKE_ARGS="'-DCMAKE_PREFIX_PATH=$tools' '-DVulkan_GLSLC_EXECUTABLE=$home/glslc'" \
    .venv/bin/homeserve engine install vulkan --config "$home/config.yaml"
.venv/bin/pytest -m gpu --junitxml "$home/results.xml" "$@"
grep -q ' skipped="0"' "$home/results.xml" || { echo "The drill failed: tests were skipped." >&2; exit 1; }
echo "The drill passed."
