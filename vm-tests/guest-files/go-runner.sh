#!/bin/sh
# Usage: go-runner --log-file=FILE --also-stdout PROGRAM ARGUMENT...
# Unlike the real one, it writes to the file alone.
log=${1#--log-file=}
shift 2
exec "$@" >>"$log" 2>&1
