#!/usr/bin/env bash
# Runs a command with no network but loopback, and with the right to make private mounts: isolated.sh COMMAND...
set -euo pipefail
# Whatever it starts ends with it.
exec unshare --map-root-user --net --mount --pid --kill-child --mount-proc -- \
    bash -c 'ip link set lo up && "$@"; exit' isolated "$@"
