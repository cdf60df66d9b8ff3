#!/usr/bin/env bash
# Usage: install.sh CMAKE BUILD_DIR HAS_CUDA [CMAKE_OPTION...]
#
# Installs the build, moves the prefix, and then uses it as an outside project would.
set -euo pipefail
cmake=$1 build=$2 has_cuda=$3
scratch=$(realpath "$(mktemp -d)")
trap 'rm -rf "$scratch"' EXIT
prefix=$scratch/moved
unset LD_LIBRARY_PATH DESTDIR

fail() {
  echo "$*"
  exit 1
}

"$cmake" --install "$build" --prefix "$scratch/installed"
mv "$scratch/installed" "$prefix"

if grep -rIlF -e "$build" -e "$scratch/installed" "$prefix"; then fail "these hold an absolute path"; fi
if find "$prefix" -iname 'libgloo*' | grep .; then fail "Gloo installs libraries of that name"; fi
for tool in "$prefix"/bin/*; do
  [[ -e $tool ]] || continue
  if ldd "$tool" | grep libwigwag | grep -vF "$prefix/"; then fail "$tool misses its own library"; fi
  "$tool" --help >/dev/null
done

"$cmake" -S "$(dirname "$0")/consumer" -B "$scratch/consumer" --no-warn-unused-cli \
  -DCMAKE_PREFIX_PATH="$prefix" -DEXPECT_CUDA="$has_cuda" "${@:4}"
"$cmake" --build "$scratch/consumer"
"$scratch/consumer/host"
if ((has_cuda)); then "$scratch/consumer/gpu"; fi

# The project of docs/getting_started.md.
root=$(dirname "$0")/../../..
mkdir "$scratch/first"
cp "$root/examples/allreduce.cc" "$scratch/first"
awk '/^```/ { inside = /cmake/; next } inside' "$root/docs/getting_started.md" >"$scratch/first/CMakeLists.txt"
"$cmake" -S "$scratch/first" -B "$scratch/first/build" --no-warn-unused-cli -DCMAKE_PREFIX_PATH="$prefix" "${@:4}"
"$cmake" --build "$scratch/first/build"
printed=$(RANK=0 WORLD_SIZE=1 "$scratch/first/build/allreduce")
[[ $printed == "rank 0 of 1: weight 0.5, gradient 1" ]] || fail "the first program printed: $printed"
