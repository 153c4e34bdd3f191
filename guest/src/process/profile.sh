# shellcheck shell=bash disable=SC1090,SC1091
# Does for a script what `bash -l` would, but for running the logout files at `exit`.
unset BASH_ENV
if [ -n "${AENV_BASH_ENV+set}" ]; then
    export BASH_ENV=$AENV_BASH_ENV
    unset AENV_BASH_ENV
fi
logout() { exit "$@"; }

# A profile may turn on `set -e`, and end in a test that is false.
if [ -r /etc/profile ]; then . /etc/profile || :; fi
if [ -r ~/.bash_profile ]; then
    . ~/.bash_profile || :
elif [ -r ~/.bash_login ]; then
    . ~/.bash_login || :
elif [ -r ~/.profile ]; then
    . ~/.profile || :
fi
if [ -n "${BASH_ENV-}" ]; then
    # Bash expands this variable's value, and does not search PATH for the file.
    eval "_aenv_file=\"$BASH_ENV\""
    case ${_aenv_file-} in
    /*) ;;
    \~/*) _aenv_file=~/${_aenv_file#*/} ;;
    *) _aenv_file=./$_aenv_file ;;
    esac
    if [ -r "$_aenv_file" ]; then . "$_aenv_file" || :; fi
    unset _aenv_file
fi
if [ -n "${AENV_LOGIN_PATH-}" ]; then . "${BASH_SOURCE[0]%/*}/aenv-login.sh"; fi
