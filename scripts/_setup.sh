# Sourced by the scripts beside it: `set_up base` or `set_up dev` makes .venv ready.
# After `use_torch VERSION` it makes .venvs/torch-VERSION ready instead.

root=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.." && pwd -P)
venv=$root/.venv
torch=torch==2.13.0
unset PYTHONDONTWRITEBYTECODE  # or every process would compile torch again

fail() {
    echo "halfstep: $*" >&2
    exit 1
}

use_torch() {
    local number='(0|[1-9][0-9]*)'
    if [[ $1 == latest ]]; then
        torch=torch
    elif [[ $1 =~ ^$number\.$number(\.$number)?$ ]]; then
        ((BASH_REMATCH[1] * 1000 + BASH_REMATCH[2] >= 2011)) ||
            fail "torch $1 is too old. Name 2.11 or a newer release."
        torch=torch==$1
        [[ -n ${BASH_REMATCH[3]} ]] || torch+='.*'
    else
        fail "--torch takes a release, such as 2.11 or 2.14.1, or 'latest', not '$1'."
    fi
    venv=$root/.venvs/torch-$1
}

find_python() {
    local name
    for name in "${PYTHON:-python3}" "${PYTHON:-python}" "${PYTHON:-python3.}"{13,12,11,14}; do
        if "$name" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            echo "$name"
            return
        fi
    done
    fail "Python 3.11 or newer is needed, and ${PYTHON:-python3} is older or missing." \
        "Install one, or name it: PYTHON=/path/to/python $0"
}

# What a finished set-up depends on. A venv does not survive a move, hence the path.
fingerprint() {
    [[ $torch != torch ]] || date +%F  # the latest release is looked for once a day
    echo "$1 $root $(cat "$root/pyproject.toml" "$root/scripts/_setup.sh" | cksum)"
}

# Python compiles the modules that are used as it imports them, which takes minutes less.
install() {
    "$venv/bin/python" -m pip install --quiet --disable-pip-version-check --no-compile "$@" >&2 ||
        fail "pip could not install ${*: -1}. Mend what it reports above, and run $0 again."
}

installed_torch() {
    "$venv/bin/python" -c 'from importlib.metadata import version; print(version("torch"))'
}

set_up() {
    local wanted=$1 stamp=$venv/halfstep-ready finished python target=$root
    finished=$(cat "$stamp" 2>/dev/null || true)
    if [[ -x $venv/bin/python ]]; then
        [[ $finished == "$(fingerprint dev)" || $finished == "$(fingerprint "$wanted")" ]] && return
    fi
    rm -f "$stamp"  # written last, so that an interrupted set-up is done again

    if ! "$venv/bin/python" -c 'import sys, pip; sys.exit(sys.version_info < (3, 11))' 2>/dev/null
    then
        python=$(find_python) || exit 1
        "$python" -m venv --clear "$venv" >&2 ||
            fail "$python could not make $venv. On Debian and Ubuntu, install python3-venv."
    fi
    echo "Setting up $venv. The first time, this takes a few minutes." >&2
    # By itself and first, or pip would take the newest torch, which can be gigabytes larger.
    if [[ $torch == torch ]]; then install --upgrade torch; else install "$torch"; fi
    [[ $wanted == dev ]] && target="${root}[dev]"
    install "torch==$(installed_torch)" --editable "$target"  # no other package may replace it
    fingerprint "$wanted" >"$stamp"
}
