#!/usr/bin/env bash
# Usage: includes.sh ROOT
#
# Checks that each folder includes only the public headers, itself and the folders below it, and
# that nothing outside a transport provider includes its headers.
set -euo pipefail

declare -A may_include=(
  [include]=""
  [core]=""
  [transport]="core"
  [rendezvous]="core transport"
  [algorithms]="core"
  [communicator]="core rendezvous transport algorithms"
  [gloo_cuda]="core rendezvous transport algorithms communicator"
  [tools]="core rendezvous transport algorithms communicator"
  [c_api]="core"
  [python]="core" # only its headers that need no linking
  [benchmarks]=""
  [examples]=""
)

# Prints a line for each include under $1 that breaks the table.
violations() (
  cd "$1"
  for folder in "${!may_include[@]}"; do
    [[ -d $folder ]] || continue
    while IFS=: read -r file line text; do
      header=${text#*[\"<]}
      header=${header%%[\">]*}
      owner=${header%%/*}
      if [[ $header == *..* ]]; then
        echo "$file:$line: $header is not spelled from the root"
      elif [[ $header =~ ^transport/.*/ && ! ${header#*/} =~ ^(connect|mesh|resume)/ ]]; then
        [[ $file == "${header%/*}"/* || $file == transport/providers.cc ]] ||
          echo "$file:$line: only its provider may include $header"
      elif [[ $owner == test || -v may_include[$owner] ]]; then
        [[ " $folder ${may_include[$folder]} " == *" $owner "* ]] ||
          echo "$file:$line: $folder/ may not include $header"
      elif [[ $header =~ ^(wigwag/)?(cuda|nccl) ]]; then
        [[ $file =~ ^(gloo_cuda|c_api|python|benchmarks|examples|include/wigwag/cuda) ]] ||
          echo "$file:$line: $header belongs to the CUDA part"
      fi
    done < <(grep -rnIE '^\s*#\s*include' "$folder")
  done
)

# The check must be able to fail.
sample=$(mktemp -d)
trap 'rm -rf "$sample"' EXIT
mkdir "$sample/transport"
printf '#include %s\n' '"core/hash.h"' '"transport/tcp/tcp_link.h"' '<communicator/group.h>' \
  '"../transport/link.h"' '<cuda_runtime.h>' '<vector>' >"$sample/transport/sample.cc"
caught=$(violations "$sample" | cut -d: -f2 | xargs)
if [[ $caught != "2 3 4 5" ]]; then
  echo "lines 2 to 5 of the sample break the table, but the check caught: $caught"
  exit 1
fi

for folder in "${!may_include[@]}"; do
  [[ -d $1/$folder ]] || { echo "$1 has no folder $folder"; exit 1; }
done
! violations "$1" | grep .
