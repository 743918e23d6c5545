#!/usr/bin/env bash
# Builds deeptlf-runtime's sdist and, from that, a manylinux_2_28 wheel, both in dist/.
#   manylinux.sh BIN TOOLCHAIN
# TOOLCHAIN is a conda environment whose g++ links against glibc 2.28.
toolchain=$(cd "$2" && pwd)
source "$(dirname "$0")/scratch.sh"

# A system of that age has too old a libstdc++ for C++20, so the wheel keeps a private one.
CXX=$(echo "$toolchain"/bin/*-conda-linux-gnu-g++) \
  LDFLAGS="-static-libstdc++ -static-libgcc -Wl,--exclude-libs,ALL" \
  quietly "$bin/python" -m build --outdir plain source/runtime

# This fails if the wheel needs anything newer.
PATH=$bin:$PATH quietly auditwheel repair --plat "manylinux_2_28_$(uname -m)" --only-plat --strip \
  --wheel-dir repaired plain/*.whl
"$bin/auditwheel" show repaired/*.whl
mkdir -p "$checkout/dist"
rm -f "$checkout"/dist/deeptlf_runtime-*
cp plain/*.tar.gz repaired/*.whl "$checkout/dist"
