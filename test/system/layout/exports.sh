#!/usr/bin/env bash
# Usage: exports.sh LIBRARY INCLUDE_DIR
#
# Checks that the shared library exports only what the public headers declare, and can be loaded
# beside libtorch and on a machine with no GPU or MPI.
set -euo pipefail
library=$1
status=0

complain() {
  echo "$*"
  status=1
}

declare -A is_public
while read -r word; do is_public[$word]=1; done < <(
  find "$2" -name '*.h' -exec sed 's|//.*||' {} + | grep -oE '\w+' | sort -u)

# "typeinfo for wigwag::A<int>::b[abi:cxx11](int) const" becomes "wigwag::A::b".
exported=$(nm -DC --defined-only "$library" | cut -d' ' -f3- |
  sed -E 's/^[a-z ]+ for //; s/::operator.*//; :a; s/<[^<>]*>//; ta; s/[[(].*//; s/.* //; s/~//' | sort -u)
grep -qx 'wigwag::Error' <<<"$exported" || complain "wigwag::Error is not exported"
for name in $exported; do
  [[ $name == wigwag* ]] || complain "$name is exported, and is not Wigwag's"
  for part in ${name//::/ }; do
    [[ -v is_public[$part] || $name != wigwag* ]] || complain "$name is exported, but no public header has \"$part\""
  done
  # A class that the headers only forward-declare, such as a private State, inherits visibility.
  owner=${name%::*}
  owner=${owner##*::}
  if [[ $owner == [A-Z]* ]] && ! grep -rqE "(class|struct)\b[^;]*\b$owner\b[^;]*(\{|$)" "$2"; then
    complain "$name is exported, but no public header defines $owner"
  fi
done

if nm -DC --undefined-only "$library" | grep wigwag; then complain "these are defined nowhere"; fi
if nm -C "$library" | grep -iE 'gloo\w*::'; then complain "libtorch has a namespace gloo"; fi
if grep -i gloo <<<"$exported ${library##*/}"; then complain "nothing may be called gloo"; fi
if readelf -d "$library" | grep -E 'NEEDED.*lib(cuda|nv|nccl|mpi|gloo)'; then
  complain "the library must load on a machine without these"
fi
exit "$status"
