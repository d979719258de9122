"""What a sandboxed command sees of the file system, as options for bubblewrap."""

import os
import sys
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from treadle.core.ports.tool import Site
from treadle.core.sandbox import Sandbox
from treadle.tools.sandbox.snapshot import links_to
from treadle.util.paths import PACKAGE

_PRIVATE = ("/tmp", "/run")  # where other programs keep their sockets

# Where well-known programs keep credentials, under the home folder.
_STORES = """
    .ssh .gnupg .netrc .git-credentials .password-store .pki .local/share/keyrings .vault-token
    .aws .azure .boto .s3cfg .oci .kube .docker .terraformrc .terraform.d/credentials.tfrc.json
    .pulumi/credentials.json .fly/config.yml .databrickscfg .pgpass .my.cnf
    .npmrc .yarnrc.yml .pypirc .cargo/credentials .cargo/credentials.toml .gem/credentials
    .m2/settings.xml .gradle/gradle.properties .local/share/uv/credentials
    .cache/huggingface/token .cache/huggingface/stored_tokens .huggingface/token
    .claude.json .claude/.credentials.json .codex/auth.json .gemini/oauth_creds.json
    .mozilla .bash_history .zsh_history
"""
# The same, under ~/.config or XDG_CONFIG_HOME.
_CONFIG_STORES = """
    gcloud gh hub glab-cli github-copilot git/credentials op doctl rclone sops containers/auth.json
    pypoetry/auth.toml composer/auth.json google-chrome chromium
"""
# The variables that move a store.
_MOVED = """
    AWS_SHARED_CREDENTIALS_FILE AWS_WEB_IDENTITY_TOKEN_FILE GOOGLE_APPLICATION_CREDENTIALS CLOUDSDK_CONFIG
    AZURE_CONFIG_DIR KUBECONFIG DOCKER_CONFIG GNUPGHOME GH_CONFIG_DIR NETRC PGPASSFILE
"""


def mount_options(
    site: Site,
    readable: Sequence[Path] = (),
    protected: Sequence[Path] = (),
    files: Mapping[Path, Path] = {},
    passed: Container[str] = (),
) -> list[str]:
    """`files` maps a place in the sandbox to the file that is put there. `passed` are variables.

    A later mount covers an earlier one, so they go from the shortest path to the longest.
    """
    sandbox, workspace, home = site.sandbox, _real(site.workspace), _real("~")
    empty = {Path(each) for each in _PRIVATE if os.path.isdir(each)}
    if sandbox.read is not None and home.is_dir() and home != Path("/"):
        empty.add(home)
    python = [each for each in (sys.prefix, sys.base_prefix, PACKAGE) if not home.is_relative_to(each)]
    wanted = _outside(workspace, [*python, *readable, *(sandbox.read or ())])
    revealed = set(map(_real, _outside(workspace, sandbox.reveals)))
    stores = _stores(passed) - revealed - {workspace}
    shown = revealed | {path for path in map(_real, wanted) if not any(map(path.is_relative_to, stores))}

    def is_visible(path: Path) -> bool:
        nearest = next((each for each in (path, *path.parents) if each in {workspace, *shown, *empty}), None)
        return nearest not in empty - shown - {workspace}

    sockets = {each for each in _sockets() if not each.is_relative_to(workspace)}
    masked = [*filter(is_visible, stores | sockets | _holding_credentials(sandbox, workspace))]
    hidden = [_real(path) for path in site.hidden if os.path.exists(path)]
    folders = {path.parent for path in (*protected, *hidden, *masked)}
    parents = {each for path in folders for each in (path, *path.parents) if workspace in each.parents}
    links = {each for path in wanted for each in links_to(path) if each.is_symlink() and not is_visible(each)}

    covered = [*empty, *masked]
    mounts = [(path, ["--tmpfs", str(path)]) for path in empty]
    mounts += [(path, _bind("--ro-bind", [path])) for path in shown if any(map(path.is_relative_to, covered))]
    mounts += [(link, ["--symlink", os.readlink(link), str(link)]) for link in links]
    # A mount point cannot be renamed, even once it is covered. Covering these with the workspace again
    # lets files still be renamed into and out of them.
    mounts += [(workspace, _bind("--bind", [workspace, *sorted(parents), workspace]))]
    mounts += [(path, _bind("--ro-bind-try", [path])) for path in protected]
    mounts += [(path, _cover(path, "--dev-bind")) for path in masked]  # it reads as an empty file
    mounts += [(place, ["--ro-bind", str(file), str(place)]) for place, file in files.items()]

    argv = ["--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc", "--ro-bind", "/proc/sys", "/proc/sys"]
    argv += [word for _, words in sorted(mounts, key=lambda mount: len(mount[0].parts)) for word in words]
    argv += [word for path in hidden for word in _cover(path, "--ro-bind")]
    return [*argv, "--setenv", "TMPDIR", "/tmp", "--chdir", str(workspace)]


def _bind(option: str, paths: Iterable[Path]) -> list[str]:
    return [word for path in paths for word in (option, str(path), str(path))]


def _cover(path: Path, option: str) -> list[str]:
    return ["--tmpfs", str(path)] if path.is_dir() else [option, os.devnull, str(path)]


def _real(path: str | Path) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))


def _outside(workspace: Path, paths: Iterable[str | Path]) -> list[Path]:
    """Those that exist, and do not lead through the workspace, where a command could redirect a link."""
    existing = filter(os.path.exists, (Path(os.path.expanduser(each)) for each in paths))
    return [path for path in existing if not any(each.is_relative_to(workspace) for each in links_to(path))]


def _stores(passed: Container[str]) -> set[Path]:
    """Those that exist. A variable that the user passes on names one that the command is meant to have."""
    import pwd  # not on Windows

    homes = {os.path.expanduser("~")}
    with suppress(KeyError):
        homes.add(pwd.getpwuid(os.getuid()).pw_dir)  # ssh does not read HOME
    configs = {os.environ.get("XDG_CONFIG_HOME", ""), *(f"{home}/.config" for home in homes)} - {""}
    paths = [f"{home}/{name}" for home in homes for name in _STORES.split()]
    paths += [f"{config}/{name}" for config in configs for name in _CONFIG_STORES.split()]
    moved = (os.environ.get(name, "") for name in _MOVED.split() if name not in passed)
    paths += [path for value in moved for path in value.split(os.pathsep)]
    return {_real(path) for path in paths if os.path.isfile(path) or os.path.isdir(path)}


def _sockets() -> Iterator[Path]:
    """The Unix sockets that programs on this machine have open. A read-only mount does not shut them."""
    with suppress(OSError):
        rows = (line.split(maxsplit=7) for line in Path("/proc/net/unix").read_bytes().splitlines())
        names = {os.fsdecode(row[7]) for row in rows if len(row) == 8 and row[7].startswith(b"/")}
        for name in names:
            with suppress(OSError):
                if Path(name).is_socket():
                    yield _real(name)


def _holding_credentials(sandbox: Sandbox, workspace: Path) -> set[Path]:
    """The `.env` files that Treadle may have been given the credentials from."""
    values = {os.fsencode(os.environ.get(name, "").strip()) for name, _ in sandbox.credentials} - {b""}
    found = set()
    for file in (file for folder in (workspace, Path()) for file in folder.glob(".env*")) if values else ():
        with suppress(OSError):
            if file.is_file() and file.stat().st_size < 1e6 and any(v in file.read_bytes() for v in values):
                found.add(_real(file))
    return found
