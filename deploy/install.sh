#!/usr/bin/env bash
# Installs or upgrades lipgate's services from this checkout, on 64-bit Raspberry Pi OS, JetPack 6 or Debian.
#
#   sudo deploy/install.sh lobby.key          an appliance or a node, whichever the key file is for
#   sudo deploy/install.sh --gateway [...]    a gateway with Mosquitto; what follows goes to `lipgate gateway init`
#   sudo deploy/install.sh                    upgrades what is installed
#
#   --extra NAME   also install lipgate's extra NAME (photo or onnx), now and at each upgrade
#   --python PATH  use this Python 3.14, now and at each upgrade, and download none
#   --venv DIR     use a virtual environment that has lipgate already, and download nothing for it
#   --build-only   download and build the release under /opt/lipgate, and install no service
#   --root DIR     a trial: write under DIR, and install no system package and start no service
#
# Settings, phrases and the gateway's data are kept. The running release stays in place unless the new one
# builds, and accepts the appliance's and the gateway's settings.
set -euo pipefail
umask 022
deploy=$(cd "$(dirname "$0")" && pwd)
COMMON_PACKAGES=(python3-venv)
EDGE_PACKAGES=(alsa-utils libportaudio2 libegl1 libgbm1 libgles2 libgl1-mesa-dri fonts-noto-cjk) # alsa-utils unmutes a new card
BROKER_PACKAGES=(mosquitto procps) # its unit reloads it with /bin/kill
PYTHON_VERSION=3.14
root='' venv='' python='' key='' role='' build_only='' init_arguments=() extras=(devices)

fail() {
    echo "install.sh: $*" >&2
    exit 1
}
run_unless_trial() { [ -n "$root" ] || "$@"; }

read_arguments() {
    while [ $# -gt 0 ]; do
        case $1 in
        -h | --help) sed -n '2,/^set/s/^# \?//p' "$0" && exit ;;
        --root) root=$(realpath -m "${2:?--root needs a directory}") && shift ;;
        --venv) venv=$(realpath -ms "${2:?--venv needs a directory}") && shift ;;
        --python) python=$(realpath -ms "${2:?--python needs a path}") && shift ;;
        --extra) [[ ${2:-} =~ ^(photo|onnx)$ ]] || fail "--extra takes photo or onnx" && extras+=("$2") && shift ;;
        --build-only) build_only=true ;;
        --gateway) role=gateway init_arguments=("${@:2}") && break ;;
        -*) fail "unknown option $1; see --help" ;;
        *) [ -z "$key" ] || fail "give one key file" && key=$1 ;;
        esac
        shift
    done
    [ -z "$key" ] || [ -z "$role" ] || fail "install the gateway and a device in two runs"
    [ -z "$key" ] || role=$(get_key_role "$key")
    etc=$root/etc/lipgate opt=$root/opt/lipgate gateway=$root/var/lib/lipgate-gateway
    units=$root/etc/systemd/system mosquitto=$root/etc/mosquitto
    mapfile -t extras < <({ printf '%s\n' "${extras[@]}" && cat "$opt/extras" 2>/dev/null; } | sort -u)
    [ -n "$python" ] || [ ! -e "$opt/python-path" ] || python=$(cat "$opt/python-path")
    [[ -z $python || $("$python" --version 2>&1) == "Python $PYTHON_VERSION."* ]] ||
        fail "--python $python is not Python $PYTHON_VERSION"
}

get_key_role() {
    [ -r "$1" ] || fail "cannot read the key file $1; \`lipgate gateway enrol\` writes one"
    case $(python3 -c 'import json, sys; print(json.load(sys.stdin.buffer)["kind"])' <"$1" 2>/dev/null) in
    appliance) echo edge ;;
    node) echo node ;;
    voice) fail "$1 is a voice key, which needs no service: give it to \`lipgate say\` or lipgate.Voice" ;;
    *) fail "$1 is not a key file as \`lipgate gateway enrol\` writes it" ;;
    esac
}

has_role() {
    [ "$role" = "$1" ] || [ -e "$etc/$1.key" ] || { [ "$1" = gateway ] && [ -e "$gateway/gateway.toml" ]; }
}

check_system() {
    [ "$(id -u)" = 0 ] || fail "run it with sudo"
    [ "$(getconf LONG_BIT)" = 64 ] || fail "this system is 32-bit; lipgate's models need a 64-bit one"
    local path
    for path in ${python:+"$python"} ${venv:+"$venv"}; do
        [[ ! $(realpath -m "$path") =~ ^/(home|root|tmp)/ ]] || fail "the services' sandbox hides $path; move it under /opt"
    done
    [ "$(systemctl --version | awk 'NR == 1 { print $2 }')" -ge 247 ] || fail "lipgate needs systemd 247 or later"
}

is_package_installed() { dpkg-query -W -f '${Status}' "$1" 2>/dev/null | grep -q 'ok installed'; }

install_packages() {
    local missing=() package
    for package; do is_package_installed "$package" || missing+=("$package"); done
    [ ${#missing[@]} -gt 0 ] || return 0
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends "${missing[@]}" >/dev/null
}

# The boards' own Pythons are too old, so uv downloads one. Prints the interpreter's path.
download_python() {
    "$tools/pip" install --quiet --upgrade uv &&
        export UV_PYTHON_INSTALL_DIR=$opt/python UV_NO_CACHE=1 UV_NO_CONFIG=1 &&
        "$tools/uv" python install --quiet --upgrade --no-bin --compile-bytecode $PYTHON_VERSION &&
        "$tools/uv" python find --system --managed-python --resolve-links $PYTHON_VERSION
}

# Each release has a directory of its own, named for its wheel, so that an unchanged one is not built again.
build_release() {
    local interpreter=$python tools=$opt/tools/bin wheel
    "$tools/pip" --version &>/dev/null || python3 -m venv --clear "$opt/tools"
    [ -n "$interpreter" ] || interpreter=$(download_python) ||
        fail "could not download Python $PYTHON_VERSION; without a network, give --python PATH"
    "$tools/pip" wheel --quiet --no-deps --ignore-requires-python --wheel-dir "$work" "$deploy/.."
    wheel=$(echo "$work"/lipgate-*.whl)
    venv=$opt/releases/$({ cat "$wheel" && echo "$interpreter" "${extras[@]}"; } | sha256sum | cut -c1-12)
    [ -e "$venv/complete" ] && return
    "$interpreter" -m venv --clear "$venv"
    "$venv/bin/pip" install --quiet --no-deps "$wheel"
    # PyAV is left out: its wheel bundles GPL codecs, and no service needs it.
    "$venv/bin/python" -I - "${extras[@]}" >"$work/requirements.txt" <<'PYTHON'
import re
import sys
from importlib.metadata import requires

for requirement in requires("lipgate"):
    requirement = re.sub(rf"; *extra == .({'|'.join(sys.argv[1:])}).$", "", requirement)
    if "extra ==" not in requirement and not re.match(r"av\b", requirement):
        print(requirement)
PYTHON
    "$venv/bin/pip" install --quiet --prefer-binary --no-warn-conflicts --requirement "$work/requirements.txt"
    sync -f "$venv" && touch "$venv/complete"
}

# The new release must accept the key and the settings before anything is replaced.
check_release() {
    local settings=$etc/edge.toml edge_key=$etc/edge.key
    [ -x "$venv/bin/lipgate" ] || fail "$venv has no lipgate"
    [ -z "$key" ] || "$venv/bin/python" -I - "$key" <<'PYTHON'
import sys
from lipgate_link.keys import Bundle

try:
    Bundle.load(sys.argv[1])
except ValueError as error:
    sys.exit(f"install.sh: {error}")
PYTHON
    [ -e "$settings" ] || settings=$deploy/edge.toml
    [ "$role" != edge ] || edge_key=$key
    if has_role edge; then "$venv/bin/lipgate" edge --config "$settings" --key "$edge_key" --check; fi
    if [ -e "$gateway/gateway.toml" ]; then get_mosquitto_listener >/dev/null; fi
}

# Arguments: mode, source, destination. After a power cut the destination is complete, in its old or new version.
install_atomically() {
    install -D -m "$1" "$2" "$3.new" && sync "$3.new" && mv "$3.new" "$3"
}

install_files() {
    local name
    install_atomically 644 "$deploy/systemd/sysusers.conf" "$root/etc/sysusers.d/lipgate.conf"
    run_unless_trial systemd-sysusers lipgate.conf
    install_atomically 644 "$deploy/systemd/lipgate-.service.d/common.conf" "$units/lipgate-.service.d/common.conf"
    for name in "${roles[@]}"; do
        install_atomically 644 "$deploy/systemd/lipgate-$name.service" "$units/lipgate-$name.service"
        [ "$name" = gateway ] || [ -e "$etc/$name.toml" ] || install_atomically 644 "$deploy/$name.toml" "$etc/$name.toml"
    done
    [ -z "$key" ] || install_atomically 600 "$key" "$etc/$role.key"
    has_role edge || return 0
    mkdir -p "$etc/phrases"
    if [ -e "$root/etc/nv_tegra_release" ]; then
        install_atomically 644 "$deploy/jetson/modprobe.conf" "$root/etc/modprobe.d/lipgate.conf"
        install_atomically 644 "$deploy/jetson/lipgate-edge.conf" "$units/lipgate-edge.service.d/jetson.conf"
    fi
}

run_as_gateway() {
    if [ -n "$root" ]; then "$@"; else (cd / && runuser -u lipgate-gateway -- "$@"); fi
}

# A new gateway gets Mosquitto, unless it names another broker or this machine's Mosquitto serves other programs.
init_gateway() {
    if [ -e "$gateway/gateway.toml" ]; then
        [ ${#init_arguments[@]} = 0 ] || echo "The gateway is set up already; its settings stay in $gateway/gateway.toml."
        return
    fi
    if [[ ! " ${init_arguments[*]} " =~ \ --(broker|mosquitto)[\ =] ]]; then
        if [ -e "$mosquitto/mosquitto.conf" ] && [ ! -e "$mosquitto/lipgate" ]; then
            echo "This machine's Mosquitto is left as it is, and the gateway uses its embedded broker."
            echo "To change that, set mosquitto = true under [broker] in $gateway/gateway.toml, and run this again."
        else
            init_arguments+=(--mosquitto)
        fi
    fi
    local index
    for index in "${!init_arguments[@]}"; do # `init` runs in another directory
        [ "${init_arguments[index]}" != --ca ] || init_arguments[index + 1]=$(realpath -m "${init_arguments[index + 1]:-}")
    done
    mkdir -p "$gateway" && chmod 700 "$gateway"
    run_unless_trial chown lipgate-gateway: "$gateway"
    run_as_gateway "$venv/bin/lipgate" gateway init --dir "$gateway" "${init_arguments[@]}" --json >/dev/null
    echo "Enrol devices with: sudo lipgate gateway --dir $gateway enrol NAME --kind appliance"
}

# Prints "PORT HOST TLS" if the gateway's settings ask for Mosquitto.
get_mosquitto_listener() {
    run_as_gateway "$venv/bin/python" -I - "$gateway" <<'PYTHON'
import sys
from lipgate_errors import LipgateError
from lipgate_gateway.setup import get_mosquitto_listener

try:
    print(*get_mosquitto_listener(sys.argv[1]) or ())
except LipgateError as error:
    sys.exit(f"install.sh: {error}")
PYTHON
}

install_mosquitto() {
    local port host tls source=$deploy/mosquitto name
    read -r port host tls <<<"$1"
    [[ $1 =~ ^[0-9]+\ [[:alnum:].:_-]+\ (True|False)$ ]] || fail "listen under [broker] is no host and port: $1"
    install -d -m 755 "$mosquitto"
    install -d -m 700 "$mosquitto/lipgate"
    run_unless_trial install_packages "${BROKER_PACKAGES[@]}"
    run_unless_trial chown mosquitto: "$mosquitto/lipgate"
    sed "s/^listener .*/listener $port $host/" "$source/lipgate.conf" >"$work/lipgate.conf"
    [ "$tls" = True ] || sed -i -E '/^(certfile|keyfile) /d' "$work/lipgate.conf"
    install_atomically 644 "$work/lipgate.conf" "$mosquitto/conf.d/lipgate.conf"
    install_atomically 755 "$source/lipgate-mosquitto-sync" "$root/usr/local/sbin/lipgate-mosquitto-sync"
    install_atomically 644 "$source/mosquitto.service.conf" "$units/mosquitto.service.d/lipgate.conf"
    for name in mosquitto-lipgate.path mosquitto-lipgate.service; do
        install_atomically 644 "$source/$name" "$units/$name"
    done
    systemctl --quiet --root="${root:-/}" enable mosquitto-lipgate.path
}

# It follows the gateway's start, which writes the logins and the certificate, and frees an embedded broker's port.
start_mosquitto() {
    /usr/local/sbin/lipgate-mosquitto-sync "$mosquitto/lipgate" "$gateway"
    systemctl restart mosquitto-lipgate.path mosquitto.service || fail "see why with: journalctl -u mosquitto"
}

switch_release() {
    local previous release
    previous=$(readlink "$opt/current" || true)
    mkdir -p "$opt" "$root/usr/local/bin"
    printf '%s\n' "${extras[@]}" >"$opt/extras"
    [ -z "$python" ] || echo "$python" >"$opt/python-path"
    ln -sfn "$venv" "$opt/current.new" && mv -T "$opt/current.new" "$opt/current"
    ln -sfn "$opt/current/bin/lipgate" "$root/usr/local/bin/lipgate"
    [ "$previous" != "$venv" ] || return 0
    for release in "$opt"/releases/*; do
        [ "$release" = "$venv" ] || [ "$release" = "$previous" ] || rm -rf "$release"
    done
}

read_arguments "$@"
roles=()
for name in gateway edge node; do has_role $name && roles+=("$name"); done
[ ${#roles[@]} -gt 0 ] || [ -n "$build_only" ] || fail "nothing is installed yet: give a key file, or --gateway"
run_unless_trial check_system
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
run_unless_trial install_packages "${COMMON_PACKAGES[@]}"
if has_role edge; then run_unless_trial install_packages "${EDGE_PACKAGES[@]}"; fi
[ -n "$venv" ] || build_release
[ -z "$build_only" ] || exit 0
check_release
install_files
listener=''
if has_role gateway; then
    init_gateway
    listener=$(get_mosquitto_listener)
fi
[ -z "$listener" ] || install_mosquitto "$listener"
switch_release
run_unless_trial systemctl daemon-reload
for name in "${roles[@]}"; do
    systemctl --quiet --root="${root:-/}" enable "lipgate-$name.service"
    run_unless_trial systemctl restart "lipgate-$name.service" || fail "see why with: journalctl -u lipgate-$name"
    if [ "$name" = gateway ] && [ -n "$listener" ]; then run_unless_trial start_mosquitto; fi
    echo "Installed lipgate-$name."
done
run_unless_trial sync
if [ -e "$root/etc/modprobe.d/lipgate.conf" ] && ! grep -qs Y /sys/module/nvidia_drm/parameters/modeset; then
    echo "This Jetson's screen needs kernel mode setting, which is on after a reboot."
fi
if has_role edge || has_role node; then echo "Check it with: sudo lipgate doctor"; fi
