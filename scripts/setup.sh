#!/usr/bin/env bash
# Installs what a checkout needs on Debian or Ubuntu: system packages, then .venv.
set -euo pipefail
cd "$(dirname "$0")/.."

missing=()
reasons=()
need() { # PACKAGE REASON CHECK...
  if ! "${@:3}" >/dev/null 2>&1; then
    missing+=("$1")
    reasons+=("  $1: $2")
  fi
}

python=${PYTHON:-python3}
cross_compiler=g++-aarch64-linux-gnu
[ "$(uname -m)" = aarch64 ] && cross_compiler=g++

need python3-venv "makes the Python environment" "$python" -c "import ensurepip"
need g++ "builds the runner for this computer" command -v g++
need "$cross_compiler" "builds the runner for arm64" command -v aarch64-linux-gnu-g++
need g++-arm-linux-gnueabihf "builds the runner for arm32" command -v arm-linux-gnueabihf-g++
need flatbuffers-compiler "makes the arm32 engine's readers" test -x /usr/bin/flatc
need libflatbuffers-dev "which use this library" test -e /usr/include/flatbuffers/flatbuffers.h
need nlohmann-json3-dev "the runner's JSON library" test -e /usr/include/nlohmann/json.hpp
if [ -z "${WITHOUT_QEMU:-}" ]; then
  need qemu-system-arm "runs the virtual phone" command -v qemu-system-aarch64
  need qemu-user "verifies fp16 on ARM code, and estimates times" command -v qemu-aarch64
fi
need mmdebstrap "fetches the virtual phone's system" command -v mmdebstrap
need debian-archive-keyring "verifies that system" test -e /usr/share/keyrings/debian-archive-keyring.gpg
need cpio "packs that system" command -v cpio
need xz-utils "unpacks the source of PyTorch, for QNNPACK on arm32" command -v xz
need bzip2 "unpacks that of Eigen" command -v bzip2
need adb "reaches phones over USB" command -v adb
need ca-certificates "lets pip verify its index" test -e /etc/ssl/certs/ca-certificates.crt
if [ -n "${FOR_TESTS:-}" ]; then
  need chromium "shows report.html to the tests" command -v chromium
  need kotlin "compiles the class that deploykit handoff writes" command -v kotlinc
  need junit4 "runs its test" test -e /usr/share/java/junit4.jar
  need npm "installs STF's adb bridge" command -v npm
fi

if [ ${#missing[@]} -gt 0 ]; then
  echo "These system packages are missing:"
  printf '%s\n' "${reasons[@]}"
  as_root=()
  if [ "$(id -u)" != 0 ]; then
    echo "Installing them with sudo."
    as_root=(sudo)
  fi
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${missing[@]}"
fi

wanted=$(cat pyproject.toml constraints.txt | sha256sum)
if [ "$(cat .venv/installed 2>/dev/null)" != "$wanted" ]; then
  if ! "$python" -c "import sys; sys.exit(sys.version_info < (3, 11))"; then
    echo "deploykit needs Python 3.11 or newer. Name one, as in: make PYTHON=python3.12" >&2
    exit 3
  fi
  echo "Installing the Python packages into .venv."
  "$python" -m venv .venv
  # torch goes first and alone, so that a CPU build is taken where the index offers one.
  if [ -n "${TORCH_INDEX:-}" ]; then
    .venv/bin/pip install --quiet --constraint constraints.txt --no-deps --index-url "$TORCH_INDEX" torch
  fi
  .venv/bin/pip install --quiet --constraint constraints.txt torch
  .venv/bin/pip install --quiet --constraint constraints.txt --editable ".[dev,examples]"
  echo "$wanted" >.venv/installed
fi
