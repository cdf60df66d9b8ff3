#!/usr/bin/env bash
# Usage: snippets.sh ROOT CXX [NVCC CUDA_INCLUDES]
#
# Compiles the C and C++ blocks of README.md and docs/ against the real headers. A block that starts
# with a function stands by itself; any other becomes the body of one, and may use the variables of
# context.h or context_c.h. Blocks that need CUDA, MPI or Fortran are left out where that is missing.
set -euo pipefail
here=$(dirname "$(realpath "$0")")
root=$1 cxx=$2 nvcc=${3:-}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

flags=(-I"$root" -I"$root/include" -I"$here")
missing=()
if [[ -n $nvcc ]]; then
  IFS=';' read -ra folders <<<"$4"
  flags+=(-DWITH_CUDA "${folders[@]/#/-I}")
else
  missing+=('Cuda|gpu[.]|stream|platform|__shared__')
fi
if mpi=$(pkg-config --cflags-only-I mpi 2>/dev/null); then
  read -ra folders <<<"$mpi"
  flags+=(-DOMPI_SKIP_MPICXX -DMPICH_SKIP_MPICXX "${folders[@]}")
else
  missing+=('mpi[.]h')
fi
echo '#include <ISO_Fortran_binding.h>' | "$cxx" -E -x c - &>/dev/null || missing+=('fortran[.]h')

# compile PAGE...
compile() {
  rm -f "$scratch"/blocks.*
  awk -v out="$scratch/blocks." -v missing="$(IFS='|' && echo "${missing[*]}")" '
    /^ *```(c|cpp)$/ { suffix = /cpp/ ? "cc" : "c"; start = FNR + 1; includes = body = ""; next }
    !suffix { next }
    /^ *#include/ { includes = includes $0 "\n"; $0 = "" }
    !/^ *```$/ { sub(/= \.\.\.;/, "= {};"); body = body $0 "\n"; next }
    missing == "" || includes body !~ missing {
      if (body ~ /__shared__/) suffix = "cu"
      standsAlone = body ~ /^[ \n]*[A-Za-z]+ [A-Za-z]+\([^\n]*\) (try )?\{\n/
      opening = (suffix == "cu" ? "__global__ " : "") "void block" ++blocks "(void) {"
      printf "%s%s\n#line %d \"%s\"\n%s%s\n", includes, standsAlone ? "" : opening, start, FILENAME,
        body, standsAlone ? "" : "}" >(out suffix)
    }
    { suffix = "" }' "$@"
  local status=0
  cd "$scratch"
  [[ -f blocks.cc ]] || { echo "found no C++ block"; return 1; }
  "$cxx" "${flags[@]}" -std=c++20 -fsyntax-only -include context.h blocks.cc || status=1
  if [[ -f blocks.c ]]; then
    "$cxx" "${flags[@]}" -x c -std=c11 -Werror -fsyntax-only -include context_c.h blocks.c || status=1
  fi
  if [[ -f blocks.cu ]]; then
    "$nvcc" "${flags[@]}" -std=c++20 -arch=sm_90 -ptx -include context.cuh blocks.cu || status=1
  fi
  return "$status"
}

# The check must be able to fail.
# shellcheck disable=SC2016
printf '```cpp\nworld.barrier();\nworld.allreduceAll();\n```\n' >"$scratch/sample.md"
if complaint=$(compile "$scratch/sample.md" 2>&1) || [[ $complaint != *sample.md:3:* ]]; then
  echo "line 3 of the sample is wrong, but the compiler said: $complaint"
  exit 1
fi

compile "$root/README.md" "$root"/docs/*.md
