#!/usr/bin/env bash
# Usage: links.sh ROOT
#
# Checks that the manual's links lead to files and headings that exist, and that the tests name
# every example.
set -euo pipefail
cd "$1"

anchors() { sed -n 's/^##* //p' "$1" | tr 'A-Z ' 'a-z-' | tr -cd 'a-z0-9_\n-'; }

# Prints a line for each link of these pages that leads nowhere.
broken_links() {
  local page link file
  for page; do
    while read -r link; do
      file=$(dirname "$page")/${link%%#*}
      [[ $link != '#'* ]] || file=$page
      if [[ ! -e $file ]] || [[ $link == *'#'* && $'\n'$(anchors "$file")$'\n' != *$'\n'${link#*#}$'\n'* ]]; then
        echo "$page: $link"
      fi
    done < <(grep -oP '\]\(\K(?!https?:)[^) ]+(?=\))' "$page")
  done
}

# The check must be able to fail.
sample=$(mktemp)
trap 'rm -f "$sample"' EXIT
printf '# A title\n[a](#a-title) [b](#a-tit) [c](no-such-page.md)\n' >"$sample"
if [[ $(broken_links "$sample" | cut -d' ' -f2 | xargs) != "#a-tit no-such-page.md" ]]; then
  echo "the check misjudges the sample's links"
  exit 1
fi

{
  broken_links ./*.md docs/*.md
  for example in examples/*.{cc,f90,py}; do
    name=$(basename "$example")
    grep -rqE "example_${name%.*}\b|\"$name\"" test || echo "no test runs $example"
  done
} | awk '{ print } END { exit NR > 0 }'
