#!/bin/sh
# Makes one major version's library from the archive that cargo built, which holds both.
#
#     RELEASE_DIR=target/release link.sh 12|13 OUTPUT
#
# An OUTPUT that ends in .a is a static library, and any other a shared one. Either defines the
# runtime's functions and no other symbol, so it cannot clash with a program's own Rust code.
set -eu

major=$1
output=$2
archive=$RELEASE_DIR/libmargay_cudart.a
scratch=$(mktemp -d)
trap 'rm -rf "$scratch" "$output.new"' EXIT

# A function that differs between the versions is compiled as NAME_12 and NAME_13.
readelf --symbols --wide "$archive" |
    awk -v major="$major" -v dir="$scratch" '
        $4 == "FUNC" && $5 == "GLOBAL" && $7 != "UND" && $8 ~ /^(__)?cuda/ {
            public = $8
            if (sub("_" major "$", "", public)) print $8, public > (dir "/renamed")
            else if (public ~ /_[0-9]+$/) next
            print "--undefined=" $8 > (dir "/roots")
            print public > (dir "/public")
        }'

ld --relocatable --gc-sections --force-group-allocation --strip-debug "@$scratch/roots" \
    "$archive" -o "$scratch/all.o"
objcopy --redefine-syms="$scratch/renamed" --keep-global-symbols="$scratch/public" \
    --remove-section=.llvmbc --remove-section=.llvmcmd --strip-unneeded \
    "$scratch/all.o" "$scratch/cudart.o"

case $output in
*.a)
    rm -f "$output.new"
    ar crsD "$output.new" "$scratch/cudart.o"
    ;;
*)
    # --default-symver gives each symbol a version named after the soname, as programs expect.
    cc -shared "$scratch/cudart.o" -o "$output.new" \
        -Wl,-soname,"libcudart.so.$major",--default-symver,--gc-sections,-z,defs,-z,nodelete,-z,now \
        -Wl,--as-needed -ldl -lpthread -lm
    ;;
esac
mv "$output.new" "$output"
