#!/bin/sh
# Makes an empty library that gives libmargay-cpu-libraries.so, beside it, one of NVIDIA's sonames.
#
#     name.sh OUTPUT
#
# It defines the symbol version that programs ask for. The dynamic loader lets the other library's
# unversioned symbols stand for those of any version.
set -eu

output=$1
soname=$(basename "$output")
trap 'rm -f "$output.new"' EXIT

# shellcheck disable=SC2016 # $ORIGIN is the dynamic loader's.
ld -shared -o "$output.new" -soname "$soname" --default-symver -rpath '$ORIGIN' \
    "$(dirname "$output")/libmargay-cpu-libraries.so"
mv "$output.new" "$output"
