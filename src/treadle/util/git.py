"""What has changed in a git repository whose files and settings cannot be trusted.

Hooks, filters, diff drivers and the file monitor are all named in a repository's settings. So the diff is
made in an empty repository of our own, which borrows only the other's objects and files.
"""

import os
import re
import tempfile
from pathlib import Path

from treadle.util.process import run_command

_SECONDS = 30.0
_LONGEST = 16_000  # bytes; the start and the end of a longer diff are kept

# `rev-parse` reads the repository's settings, but runs nothing that they name.
_ASK = 'GIT_CEILING_DIRECTORIES="${WORKSPACE%/*}" git -C "$WORKSPACE" rev-parse'
_CHANGES = f"""
set -eo pipefail
head=$({_ASK} --verify HEAD)
objects=$({_ASK} --path-format=absolute --git-path objects)
exclude=$({_ASK} --path-format=absolute --git-path info/exclude)
export GIT_CONFIG_GLOBAL=/dev/null GIT_CONFIG_NOSYSTEM=1 GIT_DIR="$PWD/git"
git init -q --bare --template= --object-format="$FORMAT"
mkdir git/info
echo '* !diff !working-tree-encoding' > git/info/attributes
printf '%s\\n' "$objects" > git/objects/info/alternates
if [ -f "$exclude" ]; then head -c 100000 "$exclude" > git/info/exclude; fi
git config core.bare false
git config core.bigFileThreshold 2m
git config core.quotePath false
git config core.safecrlf false
export GIT_WORK_TREE="$WORKSPACE"
show() {{
    git diff --no-ext-diff --no-textconv --no-color --ignore-submodules=dirty --stat -p "${{@:2}}" > part
    if [ -s part ]; then echo "$1"; cat part; fi
}}
git read-tree "$head"
git ls-files -z --others --exclude-standard | git update-index -z --add --stdin 2> /dev/null
# A push also sends the messages, and what one commit added and a later one took away.
git log --no-color --no-renames --name-status --format='%h %s' "$BASE..$head" | sed '/^$/d' > part
if [ -s part ]; then echo "Commits:"; cat part; fi
show "Committed:" "$BASE" "$head"
show "Not committed:" "$head"
"""


async def head(workspace: Path) -> str:
    """The commit that is checked out, if the workspace is the top of a repository."""
    _, output = await _run(f"{_ASK} --verify HEAD", workspace)
    return output.strip() if re.fullmatch(r"[0-9a-f]{40,64}\s*", output) else ""


async def changes(workspace: Path, base: str) -> str:
    """Since the commit `base`: the commits, what they changed, and what was not committed."""
    code, output = await _run(_CHANGES, workspace, BASE=base, FORMAT="sha1" if len(base) == 40 else "sha256")
    return f"[The changes could not be read: git ended with code {code}.]\n{output}" if code else output


async def _run(script: str, workspace: Path, **variables: str) -> tuple[int, str]:
    with tempfile.TemporaryDirectory(prefix="treadle-git-") as folder:
        env = {"WORKSPACE": os.fspath(workspace), **variables}
        return await run_command(f'unset "${{!GIT_@}}"\n{script}', folder, _SECONDS, env=env, limit=_LONGEST)
