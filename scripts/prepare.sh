# shellcheck shell=bash
# Sourced by the other scripts: checks the host, and installs and builds what they need.
# Every step does nothing when its result is there. All but Debian's packages go in the repository.

set -euo pipefail
# shellcheck disable=SC2034
called_from=$PWD
[[ ${AENV_BIN:-/} == /* ]] || export AENV_BIN=$PWD/$AENV_BIN
cd "$(dirname "${BASH_SOURCE[0]}")/.."

target=$(realpath -m "${CARGO_TARGET_DIR:-target}")
export AENV_DEPS_PATH=${AENV_DEPS_PATH:-$target/aenv-deps}
clients=$(dirname "$AENV_DEPS_PATH")/clients
export PATH=$target/venv/bin:$PWD/tests/node_modules/.bin:$PATH:$target/seaweedfs/bin:$target/kubernetes/bin:$target/compose/bin:$target/unpacked/usr/bin:$HOME/.cargo/bin:/usr/sbin:/sbin

BUILD_PACKAGES=(build-essential libclang-dev)
NODE_PACKAGES=(ca-certificates debian-archive-keyring e2fsprogs kmod mmdebstrap qemu-system-x86 xz-utils)
RUN_PACKAGES=("${NODE_PACKAGES[@]}" iproute2 python3-venv)
LAB_PACKAGES=(kmod procps systemd udev)
TEST_PACKAGES=(busybox-static git iptables libfaketime nftables openssl skopeo tini tmux umoci)
# Cargo's options for the binary without iroh and kube, and for building that quickly.
LEAN=(--package aenv --no-default-features --features host)
# shellcheck disable=SC2034
QUICK=("${LEAN[@]}" --config scripts/quick.toml)

announce() {
    printf '\n==> [%d:%02d] %s\n' $((SECONDS / 60)) $((SECONDS % 60)) "$*"
}

fail() {
    printf 'error: %s\n' "$@" >&2
    exit 1
}

# Names everything that is wrong with this host at once, before any long step.
check_host() {
    local problems=()
    [[ $(uname -sm) == "Linux x86_64" ]] || problems+=("aenv runs on Linux on x86-64, not $(uname -sm)")
    if ((EUID != 0)); then
        problems+=("a node creates namespaces and mounts, so this needs root: sudo -E env \"PATH=\$PATH\" $0")
    elif ! unshare --net --mount true 2>/dev/null; then
        problems+=("cannot create namespaces: in a container, grant CAP_SYS_ADMIN and CAP_NET_ADMIN")
    fi
    [[ -c /dev/fuse ]] || problems+=("no /dev/fuse: run \`modprobe fuse\`, or pass the device into this container")
    [[ -c /dev/net/tun ]] || problems+=("no /dev/net/tun: run \`modprobe tun\`, or pass the device into this container")
    command -v apt-get >/dev/null || problems+=("no apt-get: these scripts, and \`aenv setup\`, need Debian")
    command -v cargo >/dev/null || problems+=("no cargo in PATH: install Rust 1.95 or later with rustup")
    ((${#problems[@]} == 0)) || fail "${problems[@]}"
}

# Runs a command, and shows its output only if it fails.
quietly() {
    local output
    output=$("$@" 2>&1) || fail "\`$*\` failed:"$'\n'"$output"
}

install_packages() {
    local missing=() package
    # Elsewhere, the compiler and `aenv doctor` say what is missing.
    [[ -d /var/lib/dpkg && -x /usr/bin/apt-get ]] || return 0
    for package in "$@"; do
        [[ $(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
    done
    ((${#missing[@]} > 0)) || return 0
    ((EUID == 0)) || fail "missing packages: run \`sudo apt-get install ${missing[*]}\`"
    announce "Installing ${missing[*]}"
    # A broken third-party source fails the update but not the installation, which decides.
    apt-get update -qq || true
    quietly env DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends "${missing[@]}"
}

install_python() {
    local requirements=$1
    if [[ ! -x $target/venv/bin/pip ]]; then
        announce "Making a Python environment in $target/venv"
        quietly /usr/bin/python3 -m venv --clear "$target/venv"
    fi
    quietly "$target/venv/bin/pip" install --requirement "$requirements"
}

# Node 22 is one of the packages, since Debian's is too old for the current JavaScript SDK.
install_javascript() {
    [[ tests/node_modules/.package-lock.json -nt tests/package-lock.json ]] && return 0
    command -v npm >/dev/null || install_packages npm
    announce "Installing Node 22, E2B's JavaScript SDK and ESLint"
    (cd tests && quietly npm ci --ignore-scripts)
}

# unpack PROGRAM PACKAGE: not installed, since Debian's package would start a server on this host.
unpack() {
    local program=$1 package=$2
    command -v "$program" >/dev/null && return 0
    announce "Unpacking $package in $target/unpacked"
    mkdir -p "$target/unpacked"
    (
        cd "$target/unpacked"
        apt-get download -qq "$package" 2>/dev/null || { apt-get update -qq && quietly apt-get download "$package"; }
        dpkg-deb --extract "$package"_*.deb .
        rm "$package"_*.deb
    )
}

# unpack_from SUITE FOLDER FUNCTION: runs FUNCTION in target/FOLDER, with options in `apt` that name only that suite
# of this host's Debian 12 archive. On another system it does nothing, and the scripts say what they leave out.
unpack_from() {
    local suite=$1 place=$target/$2 archive apt
    # shellcheck disable=SC2016
    archive=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' 'Release: bookworm-updates' | sed -n 1p)
    [[ ! -d $place && -n $archive ]] || return 0
    announce "Unpacking $2 from $suite"
    rm -rf "$place.new"
    mkdir -p "$place.new/apt/lists/partial"
    pushd "$place.new" >/dev/null
    echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $archive $suite main" >apt/sources.list
    apt=(-o "Dir::Etc::SourceList=$PWD/apt/sources.list" -o Dir::Etc::SourceParts=- -o "Dir::State::Lists=$PWD/apt/lists")
    apt+=(-o "Dir::Cache=$PWD/apt" -o Dir::State::status=/dev/null -o APT::Sandbox::User=root)
    quietly apt-get "${apt[@]}" update --error-on=any
    "$3"
    rm -r apt ./*.deb
    popd >/dev/null
    mv "$place.new" "$place"
}

# It runs on the libraries and the firmware of the QEMU that is installed.
unpack_qemu() {
    quietly apt-get "${apt[@]}" download qemu-system-x86
    dpkg-deb --fsys-tarfile ./*.deb | tar --extract --strip-components=2 ./usr/bin/qemu-system-x86_64
}

# Debian's stock kernel, with the modules that the lab could need.
unpack_kernel() {
    quietly apt-get "${apt[@]}" download "$(apt-cache "${apt[@]}" depends linux-image-amd64 | awk '/Depends/ { print $2 }')"
    local wanted=(arch crypto lib net virt fs/{ext4,fuse,jbd2,mbcache.ko})
    wanted+=(drivers/{block,crypto/ccp,virtio,net/{net_failover,tun,veth,virtio_net}.ko})
    dpkg-deb --fsys-tarfile ./*.deb |
        tar --extract --wildcards './boot/vmlinuz-*' './lib/modules/*/modules.*' "${wanted[@]/#/./lib/modules/*/kernel/}"
    mv boot/vmlinuz-* vmlinuz
    mv lib/modules modules
    rmdir boot lib
}

# install_from_conda PROGRAM FOLDER PACKAGE...: what Debian lacks comes from conda-forge, where that
# is at hand. scripts/test says what it leaves out otherwise.
install_from_conda() {
    local program=$1 folder=$2
    shift 2
    if command -v "$program" >/dev/null || ! command -v micromamba >/dev/null; then
        return 0
    fi
    announce "Installing $*"
    quietly micromamba create --yes --prefix "$target/$folder" --channel conda-forge "$@"
}

# The harnesses need a newer Python than Debian 12's. This prints one, if there is any.
newer_python() {
    local python
    for python in python3 python3.12 python3.13 python3.14 "$clients/python/bin/python3"; do
        "$python" -c 'import ensurepip, sys; assert sys.version_info >= (3, 12); print(sys.executable)' 2>/dev/null && return 0
    done
    return 1
}

# install_clients NAME...: each has an environment of its own, since they want different releases of E2B's SDK.
install_clients() {
    local name python
    if ! python=$(newer_python); then
        command -v micromamba >/dev/null || return 0
        announce "Installing Python 3.12"
        quietly micromamba create --yes --prefix "$clients/python" --channel conda-forge python=3.12
        python=$(newer_python)
    fi
    for name in "$@"; do
        cmp --silent "tests/clients/$name.txt" "$clients/$name/installed.txt" && continue
        announce "Installing $name in $clients/$name"
        quietly "$python" -m venv --clear "$clients/$name"
        quietly "$clients/$name/bin/pip" install --no-compile --requirement "tests/clients/$name.txt"
        cp "tests/clients/$name.txt" "$clients/$name/installed.txt"
    done
}

# Runs a command while the script goes on, until `finish_background`.
in_background() {
    "$@" &
    background+=($!)
}

finish_background() {
    local pid
    for pid in "${background[@]}"; do
        wait "$pid"
    done
    background=()
}

background=()
# A failed script does not leave apt or `aenv setup` running behind the prompt.
trap wait EXIT

# build_aenv [CARGO_OPTION...]: sets AENV_BIN. If that is set already, nothing is built.
build_aenv() {
    [[ -z ${AENV_BIN:-} ]] || return 0
    command -v cargo >/dev/null || fail "no cargo in PATH: install Rust 1.95 or later with rustup"
    install_packages "${BUILD_PACKAGES[@]}"
    announce "Building aenv, which takes some minutes the first time"
    cargo build --release --locked "$@"
    export AENV_BIN=$target/release/aenv
}

# cargo_apart FOLDER COMMAND...: for a Cargo whose programs must not replace those under test. They go
# in target/FOLDER, and what they have in common with those is not compiled again.
cargo_apart() {
    CARGO_BUILD_BUILD_DIR=$target CARGO_TARGET_DIR=$target/$1 cargo "${@:2}" --release --locked
}

# prepare INSTALLER [CARGO_OPTION...]: builds aenv while INSTALLER downloads, then runs its setup.
prepare() {
    local installer=$1
    shift
    check_host
    install_packages "${BUILD_PACKAGES[@]}"
    in_background "$installer"
    build_aenv "$@"
    finish_background
    announce "Fetching the guest kernel and building \`base\`"
    "$AENV_BIN" setup
}

install_for_examples() {
    install_packages "${RUN_PACKAGES[@]}"
    install_python examples/requirements.txt
}

install_for_tests() {
    install_packages "${RUN_PACKAGES[@]}" "${LAB_PACKAGES[@]}" "${TEST_PACKAGES[@]}"
    unpack docker-registry docker-registry
    unpack etcd etcd-server
    unpack etcdctl etcd-client
    unpack_from bookworm-backports newer-qemu unpack_qemu
    install_from_conda "${AENV_WEED:-weed}" seaweedfs seaweedfs
    install_from_conda kube-apiserver kubernetes kubernetes-server kubernetes-client
    # Only a slow test needs it.
    [[ ${AENV_FULL:-} != 1 ]] || install_from_conda docker-compose compose docker-compose
    install_python tests/requirements.txt
    install_clients harbor
    [[ ${AENV_FULL:-} != 1 ]] || install_clients verifiers inspect
    install_javascript
}
