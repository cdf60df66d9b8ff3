#!/usr/bin/env bash
# Usage: broken.sh CMAKE ROOT [CMAKE_OPTION...]
#
# Configures the project where everything optional is half installed or broken. That must succeed,
# and the summary must say what was left out.
set -euo pipefail
cmake=$1 root=$2 options=("${@:3}")
scratch=$(realpath "$(mktemp -d)")
trap 'rm -rf "$scratch"' EXIT
prefix=$scratch/prefix
mkdir -p "$prefix"/{bin,include/{gloo,hiredis,infiniband},lib/pkgconfig,lib/cmake/GTest}

# program NAME SCRIPT
program() {
  printf '#!/bin/sh\n%s\n' "$2" >"$prefix/bin/$1"
  chmod +x "$prefix/bin/$1"
}

configure() {
  "$cmake" -S "$root" -B "$scratch/build" "${options[@]}" "$@" >"$scratch/log" 2>&1 ||
    { cat "$scratch/log" && exit 1; }
}

expect() {
  for line; do
    grep -qE "^ +$line" "$scratch/log" || { cat "$scratch/log" && echo "no line \"$line\"" && exit 1; }
  done
}

# As openmpi-bin without libopenmpi-dev: the wrapper works, and names headers that are not there.
touch "$prefix/lib/libmpi.so" "$prefix/include/mpi.h"
program mpicxx "case \$1 in
  *showme:compile) echo -I$prefix/include -I$scratch/absent ;;
  *showme:link) echo $prefix/lib/libmpi.so ;;
  *) exit 1 ;;
esac"
for package in ompi-c mpich; do
  printf 'Name: MPI\nDescription:\nVersion: 4\nCflags: -I%s\nLibs: -L%s -lmpi\n' \
    "$prefix/include" "$prefix/lib" >"$prefix/lib/pkgconfig/$package.pc"
done

# A toolkit whose nvcc knows its version, and refuses the host's compiler.
touch "$prefix/include/cuda_runtime.h" "$prefix/lib/libcudart.so"
program nvcc "case \$1 in
  --version) echo 'nvcc: NVIDIA (R) Cuda compiler driver, release 12.0, V12.0.140' ;;
  *) echo 'unsupported GNU version' >&2; exit 1 ;;
esac"

program gfortran 'exit 1'
program clang++-19 'exit 1'
program cc 'exit 1'

# Headers that do not compile or lack what is needed, and libraries that are not whole.
touch "$prefix"/include/{gloo/allreduce.h,hiredis/hiredis.h,infiniband/verbs.h} "$prefix/lib/libgloo.so"

export PATH=$prefix/bin:$PATH PKG_CONFIG_PATH=$prefix/lib/pkgconfig CC=$prefix/bin/cc
unset CUDACXX FC
configure -DMPI_CXX_COMPILER="$prefix/bin/mpicxx" -DCUDAToolkit_ROOT="$prefix" \
  -DCMAKE_INCLUDE_PATH="$prefix/include" -DCMAKE_LIBRARY_PATH="$prefix/lib" \
  -DGLOO_LIBRARY="$prefix/lib/libgloo.so" -DWIGWAG_VERBS_INCLUDE_DIR="$prefix/include" \
  -DWIGWAG_HIREDIS_INCLUDE_DIR="$prefix/include"
expect "hiredis +no" "libibverbs +no" "CUDA +no" "MPI +no" "C +no"
if grep -q "Bench peers" "$scratch/log"; then expect "Bench peers +bare$"; fi

# The cache now names headers that have been removed. C works, so Fortran has its turn, and
# GoogleTest comes without GoogleMock.
rm -r "$prefix/include" "$prefix/bin/cc"
unset CC
echo 'add_library(GTest::gtest INTERFACE IMPORTED)' >"$prefix/lib/cmake/GTest/GTestConfig.cmake"
configure -DGTest_DIR="$prefix/lib/cmake/GTest"
expect "CUDA +no" "MPI +no" "(Fortran|C) +no" "Tests +no"
