# Steps that deploy/quickstart, tests/run and .ci/run share. Each installs only what is missing.
# shellcheck shell=bash

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
TORCH_VERSION=${TORCH_VERSION:-2.11.0}
VENV=$ROOT/.venv
[ "$TORCH_VERSION" = 2.11.0 ] || VENV=$ROOT/.venv-torch-$TORCH_VERSION
STATIC_LIBRARIES=(libhiredis-dev libjansson-dev libprotobuf-c-dev libsodium-dev libsqlite3-dev
    libuv1-dev)

# Prints the time of the step in hand, if there is one.
end_step() {
    [ -z "${step_name:-}" ] || printf -- '-- %d s: %s\n' $((SECONDS - step_start)) "$step_name"
    step_name=
}

step() {
    end_step
    printf '\n== %s\n' "$*"
    step_name=$* step_start=$SECONDS
}

die() {
    echo "$(basename "$0"): $*" >&2
    exit 2
}

system_packages() {
    local missing=() as_root=() package
    command -v dpkg-query >/dev/null ||
        { echo "Not Debian or Ubuntu, so make sure you have: $*"; return; }
    for package; do
        [ "$(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null)" = installed ] ||
            missing+=("$package")
    done
    [ ${#missing[@]} -gt 0 ] || return 0
    step "Installing ${missing[*]}"
    [ "$(id -u)" = 0 ] || as_root=(sudo)
    "${as_root[@]}" apt-get update -qq
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
        apt-get install -y -q --no-install-recommends "${missing[@]}"
}

python_packages() {
    python -m pip install --disable-pip-version-check "$@" |
        { grep -v '^Requirement already' || true; }
}

prepare_build() {
    system_packages build-essential ca-certificates pkg-config python3-dev python3-venv \
        "${STATIC_LIBRARIES[@]}" protobuf-c-compiler
    step "Preparing the build tools in ${VENV#"$ROOT"/}"
    [ -x "$VENV/bin/pip" ] || python3 -m venv "$VENV"
    export PATH=$VENV/bin:$PATH
    python_packages -r "$ROOT/deploy/requirements-build.txt"
    if ! python "$ROOT/build-aux/find_cuda.py" "" >/dev/null 2>&1; then
        step "No CUDA toolkit: installing its headers and NVRTC from NVIDIA's wheels"
        python_packages -r "$ROOT/deploy/requirements-cuda.txt"
    fi
}

# Further arguments are installed with it, in versions that suit it.
install_torch() {
    step "Installing PyTorch $TORCH_VERSION (about 3 GB the first time)"
    python_packages "torch==$TORCH_VERSION" numpy "$@"
}

# The tests import few of these packages' modules, so each is compiled only when it first is.
install_torch_for_tests() {
    unset PYTHONDONTWRITEBYTECODE
    install_torch --no-compile -r "$ROOT/tests/requirements.txt" "$@"
}

# Takes a directory under build/ and meson's options. TARGETS may name some of what is there.
build() {
    local directory=$ROOT/build/$1
    shift
    step "Building ${directory#"$ROOT"/}"
    mkdir -p "$directory"
    meson setup --reconfigure "$directory" "$ROOT" "$@" >"$directory/setup.log" ||
        { cat "$directory/setup.log"; exit 1; }
    # shellcheck disable=SC2086
    ninja -C "$directory" --quiet ${TARGETS:-}
}

wheel_build_dir() {
    echo "$ROOT/build/wheel$(basename "$VENV")"
}

# Builds the wheel into dist/ and installs it. Takes meson's options.
install_from_source() {
    step "Building the wheel"
    rm -f "$ROOT"/dist/torch_gcd-*.whl
    python -m pip wheel -q --disable-pip-version-check --no-deps --no-build-isolation \
        -w "$ROOT/dist" -Cbuild-dir="$(wheel_build_dir)" "${@/#/-Csetup-args=}" "$ROOT"
    python_packages -q --no-deps --force-reinstall "$ROOT"/dist/torch_gcd-*.whl
}

# Uses the wheel with the python3 on PATH, which must have PyTorch. It needs no network.
use_wheel() {
    [ -f "$1" ] || die "there is no wheel at $1"
    step "Unpacking $1 into build/site"
    rm -rf "$ROOT/build/site"
    python3 -m pip install -q --disable-pip-version-check --no-index --no-deps \
        --target "$ROOT/build/site" "$1"
    export PYTHONPATH=$ROOT/build/site${PYTHONPATH:+:$PYTHONPATH} PATH=$ROOT/build/site/bin:$PATH
}

has_gpu() {
    nvidia-smi -L 2>/dev/null | grep -q '^GPU'
}
