# shellcheck shell=bash
# Sourced by the scripts that install test tools on first use. Nothing here writes to standard output.

test_home=$(realpath -m "${PORTFIRE_TEST_HOME:-${XDG_CACHE_HOME:-$HOME/.cache}/portfire-test}")

fail() {
    echo "${0##*/}: $*" >&2
    exit 2
}

# once FOLDER COMMAND...: has COMMAND fill FOLDER, unless that has been done. Safe between processes.
once() {
    local folder=$1
    shift
    [[ -e $folder/installed ]] && return
    mkdir -p "${folder%/*}"
    {
        flock 9
        if [[ ! -e $folder/installed ]]; then
            echo "${0##*/}: setting up $folder"
            rm -rf "$folder"
            "$@" 9>&-
            touch "$folder/installed"
        fi
    } 9>"$folder.lock" >&2 </dev/null
}

# conda_install PREFIX PACKAGE...
conda_install() {
    command -v micromamba >/dev/null || fail "micromamba is needed to install ${*:2}; put it on PATH"
    micromamba create --yes --quiet --prefix "$1" --channel conda-forge "${@:2}"
}
