# The shell tool's sandbox, and the programs that the tests run in it.
if ! { command -v bwrap && command -v nsenter && command -v git && command -v curl && command -v openssl; } >/dev/null; then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends bubblewrap util-linux git curl openssl
fi
