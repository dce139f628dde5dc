# What the install scripts share. Each argument is PROGRAM:PACKAGE, and a program that is there is left alone.

install_directory=$(cd "$(dirname "$0")/../.." && pwd)/build/servers

is_installed() {
    (PATH=$PATH:/usr/sbin && command -v "$1" >/dev/null) || [ -x "$install_directory/$1/bin/$1" ]
}

can_use_debian() {
    [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null
}

from_debian() {
    missing=""
    for need; do
        is_installed "${need%%:*}" || missing="$missing ${need#*:}"
    done
    [ -n "$missing" ] || return 0
    if ! can_use_debian; then
        echo "The tests need these Debian packages or their like:$missing. Install them, and run this again." >&2
        exit 1
    fi
    apt-get update -qq
    # shellcheck disable=SC2086  # one word for each package
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends -o DPkg::Lock::Timeout=300 $missing
}

from_conda_forge() {
    for need; do
        program=${need%%:*}
        is_installed "$program" && continue
        if ! command -v micromamba >/dev/null; then
            echo "The tests need $program. Put it on the PATH, or install micromamba and run this again." >&2
            exit 1
        fi
        micromamba create --quiet --yes --prefix "$install_directory/$program" --channel conda-forge "${need#*:}"
    done
}
