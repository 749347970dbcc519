# Functions that the CI scripts share.
# shellcheck shell=bash

retry() { "$@" || { sleep 5; "$@"; } || { sleep 30; "$@"; }; }

install_packages() {
    if ! dpkg --status "$@" >/dev/null 2>&1; then
        retry apt-get update -qq
        DEBIAN_FRONTEND=noninteractive retry apt-get install -qq -y --no-install-recommends "$@" >/dev/null
    fi
}
