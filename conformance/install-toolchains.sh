#!/bin/sh
# Installs the missing Debian packages that build and lint the C++ library.
set -eu

# Debian's Node.js is too old.
if ! node -e 'process.exit(parseInt(process.versions.node) >= 26 ? 0 : 1)' 2>/dev/null; then
    echo "The TypeScript library requirements Node.js 26 or later on the PATH. Install it, and run this again." >&2
    exit 1
fi

missing=""
for requirement in g++:g++ cmake:cmake clang-format:clang-format clang-tidy:clang-tidy; do
    command -v "${requirement%:*}" >/dev/null || missing="$missing ${requirement#*:}"
done
[ -e /usr/include/msgpack.hpp ] || missing="$missing libmsgpack-cxx-dev"
[ -e /usr/include/nlohmann/json.hpp ] || missing="$missing nlohmann-json3-dev"
[ -n "$missing" ] || exit 0

if [ "$(id -u)" != 0 ] || ! command -v apt-get >/dev/null; then
    echo "Install these Debian packages, or their equivalents, and run this again:$missing" >&2
    exit 1
fi
apt-get update -qq
# shellcheck disable=SC2086
DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends $missing
