# shellcheck shell=sh
# A login shell that aenv started reads this after its profiles, which may have reset PATH.
# The sandbox's PATH goes back in before the system's directories, so that what a profile put in
# front of those stays in front.
if [ -n "${AENV_LOGIN_PATH-}" ] && [ "${PATH-}" != "$AENV_LOGIN_PATH" ]; then
    _aenv_front='' _aenv_rest=${PATH-}:
    while [ -n "$_aenv_rest" ]; do
        case ${_aenv_rest%%:*} in
        /usr/local/sbin | /usr/local/bin | /usr/sbin | /usr/bin | /sbin | /bin) break ;;
        esac
        _aenv_front=$_aenv_front${_aenv_rest%%:*}: _aenv_rest=${_aenv_rest#*:}
    done
    _aenv_rest=$_aenv_front$AENV_LOGIN_PATH:$_aenv_rest _aenv_front=:
    while [ -n "$_aenv_rest" ]; do
        case $_aenv_front: in
        *":${_aenv_rest%%:*}:"*) ;;
        *) _aenv_front=$_aenv_front${_aenv_rest%%:*}: ;;
        esac
        _aenv_rest=${_aenv_rest#*:}
    done
    _aenv_front=${_aenv_front#:}
    export PATH="${_aenv_front%:}"
fi
# What brought the shell here is not passed on, unless a profile has made it its own.
case ${ENV-} in */aenv-login.sh) unset ENV ;; esac
case ${PROMPT_COMMAND-} in ". "*/aenv-login.sh) unset PROMPT_COMMAND ;; esac
unset AENV_LOGIN_PATH _aenv_front _aenv_rest
