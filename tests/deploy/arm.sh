#!/usr/bin/env bash
# Build the server for 64-bit Arm in DIR, where test_arm.py runs it under QEMU.
# Needs Debian on x86-64, root, debootstrap, and the project's environment on PATH.
#
#   DEBIAN_MIRROR   where debootstrap gets Python and oneDNN, if not from its default
set -euo pipefail

[[ $# == 1 ]] || { echo "usage: $0 DIR" >&2; exit 2; }
dir=$(realpath -m "$1")
root=$dir/root
cd "$(dirname "$0")/../.."

if ! command -v qemu-aarch64 >/dev/null || ! command -v aarch64-linux-gnu-g++ >/dev/null; then
    apt-get update -q
    DEBIAN_FRONTEND=noninteractive apt-get install -qy --no-install-recommends \
        qemu-user g++-aarch64-linux-gnu
fi

if [[ ! -x $dir/python ]]; then
    debootstrap --download-only --arch=arm64 --variant=minbase \
        --include=python3,libpython3-dev,libdnnl-dev trixie "$dir/download" \
        ${DEBIAN_MIRROR:+"$DEBIAN_MIRROR"}
    for package in "$dir"/download/var/cache/apt/archives/*.deb; do dpkg -x "$package" "$root"; done
    rm -r "$dir/download"

    python -c "import tomllib; file = tomllib.load(open('pyproject.toml', 'rb'))
print(*file['project']['dependencies'], 'cmeel-eigen>=3.4,<4', sep='\n')" >"$dir/requirements.txt"
    python -m pip install -q --only-binary=:all: --python-version 3.13 \
        --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
        --target "$dir/packages" -r "$dir/requirements.txt"

    cat >"$dir/python" <<END
#!/bin/sh
PYTHONPATH="$dir/packages" exec qemu-aarch64 -L "$root" "$root/usr/bin/python3" "\$@"
END
    chmod +x "$dir/python"
fi

# Not optimised, since nothing is timed under emulation.
cmake -S native -B "$dir/native" -G Ninja \
    -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
    -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DCMAKE_CXX_FLAGS="-idirafter $root/usr/include" \
    -DPython_EXECUTABLE="$dir/python" -Dpybind11_DIR="$(python -m pybind11 --cmakedir)" \
    -DPython_INCLUDE_DIR="$root/usr/include/python3.13" \
    -DKERNELSERVE_ONEDNN_ROOT="$root/usr"
cmake --build "$dir/native" --parallel "$(nproc)"
cp -r service/kernelserve client/kernelserve_client "$dir/packages"
cmake --install "$dir/native" --prefix "$dir/packages"
python -c "import importlib.metadata as m; print(m.distribution('kernelserve').read_text('METADATA'))" |
    install -D /dev/stdin "$dir/packages/kernelserve.dist-info/METADATA"
# This compiles the modules, which is too slow under emulation for a test to wait for.
"$dir/python" -c "import kernelserve.server.command, kernelserve.formats.onnx"
