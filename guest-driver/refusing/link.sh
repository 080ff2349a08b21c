#!/bin/sh
# Makes a library that only refuses, from the files here that are named after it.
#
#     link.sh FOLDER/libNAME.so.MAJOR
#
# NAME.txt lists its functions, each under the last `returns` line, and may give a symbol `version`.
# NAME.c has the few that do more.
set -eu

output=$1
soname=$(basename "$output")
name=${soname%%.*}
source=$(dirname "$0")/${name#lib}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch" "$output.new"' EXIT

awk -v soname="$soname" -v dir="$scratch" '
    /^#/ { next }
    $1 == "version" { print ($2 == "SONAME" ? soname : $2), "{ global: *; };" > (dir "/versions"); next }
    $1 == "returns" { value = $2; next }
    { for (i = 1; i <= NF; i++) print "REFUSED(" $i ", " value ")" > (dir "/refused.h") }
' "$source.txt"

set -- -Wl,-soname,"$soname",-z,defs
[ ! -e "$scratch/versions" ] || set -- "$@" -Wl,--version-script="$scratch/versions"
cc -shared -fPIC -s -Wall -Wextra -Werror -I "$scratch" "$source.c" -o "$output.new" "$@"
mv "$output.new" "$output"
