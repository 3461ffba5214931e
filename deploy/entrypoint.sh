#!/bin/sh
# The image's entry point: runs `crispseg` with the container's arguments.

# A cache must be writable to be used, so it gets a copy. A file's name identifies its code, so the copy can join the
# files of an earlier start, even one of another release.
{ mkdir -p "$NUMBA_CACHE_DIR" && cp -Ru /opt/crispseg/numba/. "$NUMBA_CACHE_DIR"; } ||
    echo "crispseg: can't write to $NUMBA_CACHE_DIR: mount a writable /tmp, such as --tmpfs /tmp:exec" >&2

exec crispseg "$@"
