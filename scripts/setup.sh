# shellcheck shell=bash
# The set-up that the scripts and .ci/run share. It installs only what is missing,
# says so first, and needs no network once everything is there.
#
#   CXX          the compiler; by default c++, or g++-12 where that is too old
#   CMAKE_ARGS   more options for CMake, which pip's build gets too
#   PYTHON       a Python that has torch; by default python3 or python, if one of them has it
#   WIGWAG_VENV  where Python packages go; by default .venv
#   FROM_SDIST   if set, the package is installed from the wheel of an sdist, built outside the checkout,
#                and its torch backend is then built from the installed source

cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit

export WIGWAG_VENV=${WIGWAG_VENV:-$PWD/.venv}
export CMAKE_BUILD_PARALLEL_LEVEL=${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}
export CTEST_PARALLEL_LEVEL=${CTEST_PARALLEL_LEVEL:-4} # the tests mostly wait
export PIP_DISABLE_PIP_VERSION_CHECK=1
python=$WIGWAG_VENV/bin/python

say() { printf '\n==> %s\n' "$*"; }

fail() {
  printf '%s: %s\n' "$0" "$*" >&2
  exit 1
}

has_command() { command -v "$1" >/dev/null; }

has_header() {
  local prefix prefixes flags=()
  IFS=: read -ra prefixes <<<"${CMAKE_PREFIX_PATH:-}:${CMAKE_INCLUDE_PATH:-}"
  for prefix in "${prefixes[@]}"; do
    [[ -z $prefix ]] || flags+=("-I$prefix" "-I$prefix/include")
  done
  printf '#if !__has_include(<%s>)\n#error\n#endif\n' "$1" |
    "${CXX:-c++}" "${flags[@]}" -E -x c++ - &>/dev/null
}

# has_module PYTHON MODULE, without the seconds that importing torch takes.
has_module() {
  "$1" -c 'import importlib.util, sys; sys.exit(not importlib.util.find_spec(sys.argv[1]))' "$2" 2>/dev/null
}

has_gpu() { [[ $(nvidia-smi -L 2>/dev/null) == GPU* && ${CUDA_VISIBLE_DEVICES-all} != "" ]]; }

# Failure is only a warning: the build may find a package elsewhere, or can say what it lacks.
apt_install() {
  (($# > 0)) || return 0
  local apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq)
  ((EUID == 0)) || apt=(sudo "${apt[@]}")
  say "Installing with apt-get: $*"
  if has_command apt-get && has_command "${apt[0]}"; then
    "${apt[@]}" update || true
    "${apt[@]}" install -y --no-remove --no-install-recommends "$@" >/dev/null && return
  fi
  echo "Could not install $*. Going on without." >&2
}

pip_install() {
  (($# > 0)) || return 0
  say "Installing with pip into $WIGWAG_VENV: $*"
  "$python" -m pip install --quiet --no-compile "$@" || fail "pip could not install $*"
}

# The project's own environment. It borrows the packages of a Python that has torch, if there is
# one, and leaves that Python as it was.
set_up_venv() {
  if [[ -z ${PYTHON:-} ]] && has_module "$python" torch; then return; fi
  local candidate lender=
  for candidate in ${PYTHON:-python3 python}; do
    if has_module "$candidate" torch; then
      lender=$candidate
      break
    fi
  done
  [[ -n $lender || -z ${PYTHON:-} ]] || fail "PYTHON=$PYTHON has no torch"

  if [[ -z $lender ]]; then
    has_module "$python" pip && return
    has_module python3 ensurepip || apt_install python3 python3-venv
    python3 -m venv "$WIGWAG_VENV" || fail "cannot make the Python environment $WIGWAG_VENV"
    return
  fi
  say "Using the torch of $(command -v "$lender")"
  local options=() site
  has_module "$lender" pip && options=(--without-pip)
  "$lender" -m venv "${options[@]}" "$WIGWAG_VENV" || fail "cannot make the Python environment $WIGWAG_VENV"
  site=$("$python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
  "$lender" - >"$site/borrowed.pth" <<'PY'
import sys

for path in sys.path:
    if path.endswith(("site-packages", "dist-packages")):
        print(f"import site; site.addsitedir({path!r})")
PY
}

package_of() {
  case $1 in
    xdist) echo pytest-xdist ;;
    *) echo "${1//_/-}" ;;
  esac
}

# set_up_package_build MODULE...: what pip needs to build the package, and each MODULE.
set_up_package_build() {
  set_up_venv
  local module missing=() headers
  headers=$("$python" -c 'import sysconfig; print(sysconfig.get_path("include"))')
  [[ -f $headers/Python.h ]] || apt_install python3-dev
  for module in nanobind scikit_build_core "$@"; do
    has_module "$python" "$module" || missing+=("$(package_of "$module")")
  done
  pip_install "${missing[@]}"
}

# set_up_python MODULE...: the same, and torch.
set_up_python() { set_up_package_build torch "$@"; }

# What the tests of test/frameworks/ need. The torch that is installed stays.
set_up_frameworks() {
  local module torch
  has_command ip || [[ -x /usr/sbin/ip ]] || apt_install iproute2
  has_command node || apt_install nodejs
  for module in accelerate deepspeed jax lightning perfetto ray transformers viztracer; do
    has_module "$python" "$module" && continue
    torch=$("$python" -c 'import importlib.metadata as m; print(m.version("torch"))')
    DS_ACCELERATOR=cpu DS_BUILD_OPS=0 pip_install "torch==$torch" -r test/frameworks/requirements.txt
    return
  done
}

is_new_compiler() {
  printf '#if !defined(__clang__) && __GNUC__ < 12\n#error\n#endif\n' | "$1" -E -x c++ - &>/dev/null
}

is_new_cmake() {
  has_command cmake && printf 'cmake version 3.25\n%s\n' "$(cmake --version | head -n 1)" | sort -CV
}

set_up_cpp() {
  local missing=()
  has_command "${CXX:-c++}" || missing+=(g++)
  has_command cmake || missing+=(cmake)
  has_command ninja || has_command make || missing+=(ninja-build)
  has_header fmt/core.h || missing+=(libfmt-dev)
  has_header gmock/gmock.h || missing+=(libgtest-dev libgmock-dev)
  has_header CLI/CLI.hpp || missing+=(libcli11-dev)
  has_header nlohmann/json.hpp || missing+=(nlohmann-json3-dev)
  has_header openssl/ssl.h || missing+=(libssl-dev)
  has_header isa-l/crc.h || missing+=(libisal-dev)
  has_header hiredis/hiredis.h || missing+=(libhiredis-dev)
  has_header infiniband/verbs.h || missing+=(libibverbs-dev)
  has_header hwloc.h || missing+=(libhwloc-dev)
  apt_install "${missing[@]}"

  # The compiler and the CMake that Ubuntu 22.04 starts with are both too old.
  if [[ -z ${CXX:-} ]] && ! is_new_compiler c++; then
    has_command g++-12 || apt_install g++-12
    export CXX=g++-12
  fi
  if ! is_new_cmake; then
    set_up_venv
    [[ -x $WIGWAG_VENV/bin/cmake ]] || pip_install --ignore-installed cmake
    export PATH=$WIGWAG_VENV/bin:$PATH
  fi

  if has_command ninja; then export CMAKE_GENERATOR=${CMAKE_GENERATOR:-Ninja}; fi
  # With paths made relative, and one name for the compiler (pip would say g++), pip's build of the
  # library finds the objects of build/ in the cache.
  if has_command ccache; then
    export CXX=${CXX:-c++}
    export CMAKE_CXX_COMPILER_LAUNCHER=ccache CMAKE_CUDA_COMPILER_LAUNCHER=ccache
    export CCACHE_BASEDIR=$PWD CCACHE_NOHASHDIR=1
  fi
}

# Unpacks Debian's arm64 libraries into the sysroot of the aarch64 preset. apt gets package lists of
# its own for that, so the machine gains no architecture and its packages stay as they are.
unpack_aarch64_libraries() (
  sysroot=$PWD/build-aarch64/sysroot
  [[ ! -d $sysroot ]] || exit 0
  packages=(libcli11-dev libfmt-dev libgmock-dev libgtest-dev libibverbs-dev libisal-dev libssl-dev
    nlohmann-json3-dev)
  say "Unpacking for arm64 into $sysroot: ${packages[*]}"
  scratch=$sysroot.partial
  trap 'rm -rf "$scratch"' EXIT
  apt=(-o APT::Architecture=arm64 -o APT::Architectures=arm64 -o "APT::Sandbox::User=$(id -un)"
    -o "Dir::Cache=$scratch" -o "Dir::State::Lists=$scratch" -o Dir::State::status=/dev/null)
  mkdir -p "$scratch/partial" && cd "$scratch" && apt-get -qq "${apt[@]}" update || exit
  # The shared libraries' packages have a version in their names.
  mapfile -t shared < <(apt-cache "${apt[@]}" depends "${packages[@]}" |
    awk '$1 == "Depends:" && $2 ~ /^lib(fmt|isal|ssl)[0-9]/ { print $2 }')
  apt-get -qq "${apt[@]}" download "${packages[@]}" "${shared[@]}" || exit
  for package in ./*.deb; do dpkg --extract "$package" root || exit; done
  mv root "$sysroot"
)

set_up_aarch64() {
  local missing=()
  has_command aarch64-linux-gnu-g++ || missing+=(g++-aarch64-linux-gnu)
  has_command qemu-aarch64 || missing+=(qemu-user)
  has_command openssl || missing+=(openssl)
  apt_install "${missing[@]}"
  unpack_aarch64_libraries
}

# configure FOLDER [OPTION...]
configure() {
  local extra
  read -ra extra <<<"${CMAKE_ARGS:-}"
  cmake -S . -B "$1" "${extra[@]}" "${@:2}"
}

# With ccache, the library's objects are again those of build/.
install_from_sdist() (
  say "Building the Python package: an sdist, a wheel from that, and pip install"
  scratch=$(mktemp -d) || exit
  trap 'rm -rf "$scratch"' EXIT
  "$python" -c 'import sys, scikit_build_core.build as b; b.build_sdist(sys.argv[1])' "$scratch" &&
    cd "$scratch" && mkdir source && tar -xf ./*.tar.gz -C source --strip-components=1 &&
    CCACHE_BASEDIR=$scratch/source WIGWAG_TORCH_DIRS=OFF \
      "$python" -m pip wheel --no-build-isolation --no-deps ./source &&
    "$python" -m pip install --no-deps --force-reinstall ./*.whl &&
    CXX="${CMAKE_CXX_COMPILER_LAUNCHER:-} ${CXX:-c++}" "$WIGWAG_VENV/bin/wigwag-build-backend"
)

# Without isolation, the build keeps its folder and needs no network.
install_backend() {
  if [[ -n ${FROM_SDIST:-} ]]; then
    install_from_sdist
    return
  fi
  say "Building the Python package: pip install --no-build-isolation ."
  "$python" -m pip install --no-build-isolation --no-deps .
}
