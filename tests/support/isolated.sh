#!/usr/bin/env bash
# Runs a command with no network but loopback, and with the right to make private mounts: isolated.sh COMMAND...
set -euo pipefail
exec unshare --map-root-user --net --mount -- sh -c 'ip link set lo up && exec "$@"' isolated "$@"
