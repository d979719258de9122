# The shell tool's sandbox, and git for the test that fixes a bug in a repository.
if ! command -v bwrap >/dev/null || ! command -v git >/dev/null; then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends bubblewrap git
fi
