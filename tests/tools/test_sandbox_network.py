"""What a sandboxed command can reach. Every host here is a loopback listener of the test's own."""

import asyncio
import base64
import json
import os
import re
import shutil
import socket
import ssl
import sys
import tempfile
from pathlib import Path
from unittest.mock import AsyncMock, Mock
from urllib.parse import quote

import pytest
import trustme
from hypothesis import given
from hypothesis import strategies as st
from support.hosts import PYTHON, TOKEN, Host, git, own_machine
from support.needs import need

from treadle import Agent, ConfigError, Done, Runs
from treadle import events as e
from treadle.core.messages import text_of
from treadle.core.sandbox import host_of
from treadle.testing import ScriptedModel, call
from treadle.tools.sandbox import proxy, routes
from treadle.tools.sandbox.credentials import Credentials
from treadle.tools.sandbox.options import sandbox_of

BEARER = '-H "Authorization: Bearer $BOT"'
ANYTHING = {"allow": ["*"]}


@pytest.fixture(autouse=True)
def home(monkeypatch, tmp_path):
    """Outside /tmp, which a sandbox hides anyway."""
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        yield own_machine(monkeypatch, Path(folder))


def agent_with(sandbox, *commands, env=(), **fields):
    model = ScriptedModel(*(call("shell", command=each) for each in commands), "Done.")
    return Agent(model, tools=[{"shell": {"sandbox": sandbox, "env": env}}], permissions=ANYTHING, **fields)


async def shell(sandbox, *commands, **fields):
    """The result of each command, and the run's warnings."""
    outcome = await agent_with(sandbox, *commands, **fields).run("Go")
    assert isinstance(outcome, Done), outcome
    events = await Runs().events(outcome.run)
    results = [text_of(each.content) for each in events if isinstance(each, e.CallFinished)]
    return *results, [each.text for each in events if isinstance(each, e.Noted) and each.topic == "warning"]


def with_token(host, *others):
    return {"network": [host.name, *(each.name for each in others)], "credentials": {"BOT": host.name}}


@pytest.mark.parametrize("tls", [False, True])
async def test_only_listed_hosts_are_reached_and_refusals_are_told_and_journalled(home, tls):
    with Host(tls=tls) as near, Host("127.0.0.2", tls=tls) as far, Host("127.0.0.2", tls=tls) as other:
        curl = 'curl -sS --cacert "$GIT_SSL_CAINFO"'
        allowed, refused, direct, warnings = await shell(
            {"network": [near.name, far.name]},
            f"{curl} {near.url} {far.url}",
            f"{curl} {other.url}; {curl} {other.url}",
            f"{curl} --noproxy '*' {other.url}",
        )
    why = f"The sandbox refused {other.name}: it is not in the `network` list."
    assert allowed == "hello\nhello\n"
    assert (f"[{why}]" in refused, "may have had effects" in refused) == (True, False)
    assert "Exit code 7" in direct
    assert (warnings, other.connections) == ([why], 0)


async def test_a_host_with_no_port_is_any_port_and_the_journal_of_refusals_is_bounded():
    with Host() as one, Host() as two, Host("127.0.0.2") as other:
        allowed, refused, warnings = await shell(
            {"network": ["127.0.0.1"]},
            f"curl -s {one.url} {two.url}",
            "curl -so /dev/null"
            + "".join(f" -H 'Host: n{n}.invalid' {one.url} --next -so /dev/null" for n in range(40))
            + f" {other.url}",
        )
    assert (allowed, one.connections, other.connections) == ("hello\nhello\n", 1, 0)
    assert (refused.count("[The sandbox refused"), len(warnings)) == (5, 21)
    assert "Host header names n0.invalid" in warnings[0]


@pytest.mark.parametrize("tls", [False, True])
async def test_a_credential_goes_only_to_its_host_and_only_in_its_headers(tls):
    with Host("127.0.0.2", tls=tls) as api, Host(tls=tls) as other:
        *results, _ = await shell(
            with_token(api, other),
            f"curl -sS {BEARER} {api.url}/private/a {api.url}/private/b;"
            f'curl -sS -u "x:$BOT" {api.url}/private/c',
            f'curl -sS -A "$BOT" -H "X-Note: $BOT" -d "$BOT" "{api.url}/$BOT?q=$BOT"',
            f"curl -sS {BEARER} {other.url}/private/a",
            f"curl -sS --location-trusted {BEARER} {api.url}/redirect/{quote(other.url)}/private/b",
        )
    assert results == ["hello\n" * 3, "hello\n", "Who?", "Who?"]
    assert TOKEN not in api.requests[3] + other.heard
    assert other.heard.count("Bearer treadle-placeholder-") == 4  # the header, and the test's decoding of it


async def test_two_names_of_one_port_are_two_hosts():
    with Host() as host:
        named = f"localhost:{host.server_port}"
        sandbox = {"network": [host.name, named], "credentials": {"BOT": named}}
        result, _ = await shell(sandbox, f"curl -s {BEARER} {named}/private/a {host.name}/private/a")
    assert result == "hello\nWho?"


@pytest.mark.parametrize("credential", [False, True])
async def test_a_request_cannot_name_another_host_than_its_tunnel(credential):
    with Host("127.0.0.2", tls=True) as api:
        port = api.server_port
        sni, header, warnings = await shell(
            with_token(api) if credential else {"network": [api.name]},
            f"curl -sk {BEARER} --connect-to localhost:{port}:{api.name} --noproxy '' https://localhost:{port}/",
            f"curl -sk {BEARER} -H 'Host: localhost' {api.url}" if credential else "true",
        )
    assert "the TLS handshake names localhost" in sni
    assert ("Host header names localhost" in header, len(warnings)) == (credential, 1 + credential)
    assert api.requests == []


async def test_a_handshake_name_that_is_not_ascii_is_refused_without_a_traceback(monkeypatch):
    monkeypatch.setattr(sys, "unraisablehook", hook := (printed := []).append)
    context, hello = ssl.create_default_context(), ssl.MemoryBIO()
    with pytest.raises(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), hello, server_hostname="cafe.test").do_handshake()
    client = Mock(buffer=(data := hello.read().replace(b"cafe.test", b"caf\xe9.test")))
    client.receive = AsyncMock(return_value=data)
    with pytest.raises(routes.Refused, match=r"xe9\.test.*it is not a host"):
        await proxy._starts_tls(client, [host_of("cafe.test:443")])
    assert (printed, sys.unraisablehook) == ([], hook)


async def test_a_host_that_echoes_a_credential_does_not_hand_it_over():
    with Host(tls=True) as api:
        ways = f"{api.url}/echo/{{plain,gzip,header,br}}"
        *_, warnings = await shell(
            with_token(api),
            f'curl -si --compressed -r 0-9 {BEARER} "{ways}" > got; curl -si -u "x:$BOT" "{ways}" >> got',
            f"curl -s {BEARER} {api.url}/echo/base64 > encoded",
        )
    got = Path("got").read_text()
    assert got.count("X-Seen: Bearer treadle-placeholder-") == 1
    assert got.count("Authorization: Bearer treadle-placeholder-") == 2
    assert all(TOKEN in each and "Range" not in each for each in api.requests)
    for secret in (TOKEN, TOKEN[::-1], base64.b64encode(f"x:{TOKEN}".encode()).decode()[4:-4]):
        assert secret not in got
    assert Path("encoded").read_text().count("treadle-placeholder-") == 2
    assert "could hide a credential" in warnings[0]


@given(st.binary(max_size=40), st.sampled_from([str, quote, json.dumps]), st.booleans(), st.integers(1, 50))
def test_a_credential_is_taken_out_however_a_reply_is_cut(before, spell, encoded, size):
    credentials = Credentials(sandbox_of({"network": ["a.test"], "credentials": {"BOT": "a.test"}}))
    body = before + spell(TOKEN).encode() + b"\nend"
    body = base64.b64encode(body) if encoded and spell is str else body
    passed = held = b""
    for start in range(0, len(body), size):
        ready, held = credentials.split(held + body[start : start + size])
        passed += ready
    held = credentials.take_out(held)
    assert passed + held == credentials.take_out(body)
    assert passed.count(b"treadle-placeholder") + held.count(b"treadle-placeholder") <= 1
    assert b"treadle-placeholder" in passed + held


def test_a_credential_is_not_sent_in_clear_text_unless_its_port_is_named():
    def sent(entry, target, tls):
        credentials = Credentials(sandbox_of({"network": ["*"], "credentials": {"BOT": entry}}))
        placeholder = credentials.placeholders["BOT"].encode()
        return credentials.put_in(b"X-Api-Key", placeholder, host_of(target), tls=tls) == TOKEN.encode()

    assert sent("a.test", "a.test:443", True) and sent("a.test:8080", "a.test:8080", False)
    assert not sent("a.test", "a.test:80", False) and not sent("a.test:443", "a.test:443", False)
    assert not sent("a.test", "b.a.test:443", True)


async def test_a_credential_is_nowhere_in_the_sandbox(monkeypatch):
    monkeypatch.setenv("COPY", f"x {TOKEN}")
    monkeypatch.setenv("PASSED", f"y {TOKEN}")
    Path(".env").write_text(f"BOT={TOKEN}\n")
    with Host() as api:
        dump = "(env; cat /proc/*/environ /proc/*/cmdline .env /run/treadle/*) > dump"
        await shell(with_token(api), dump, env=["PASSED"])
    dump = Path("dump").read_text()
    assert re.search("^PASSED=y treadle-placeholder-", dump, re.M) and "BEGIN CERTIFICATE" in dump
    assert TOKEN not in dump and "PRIVATE KEY" not in dump


async def test_a_credential_is_not_sent_to_a_host_whose_certificate_is_not_trusted():
    with Host(tls=True, issuer=trustme.CA()) as api:
        result, _ = await shell(with_token(api), f"curl -sk {BEARER} {api.url}")
    assert ("its certificate is not trusted" in result, api.requests) == (True, [])


async def test_large_bodies_pass_unchanged_in_both_directions():
    Path("sent").write_bytes(os.urandom(3_000_000))
    with Host("127.0.0.2", tls=True) as api, Host("127.0.0.2", tls=True) as plain:
        commands = [
            f"curl -sS --data-binary @sent {api.url}/mirror | cmp - sent",
            f"curl -sS -T - {api.url}/mirror < sent | cmp - sent",
            f"curl -sS --data-binary @sent {plain.url}/mirror | cmp - sent",
            f"curl -sSI {api.url} | grep -c 'Content-Length: 6'",
        ]
        assert await shell(with_token(api, plain), " && ".join(commands)) == ("1\n", [])


async def test_pip_npm_and_git_work_with_a_credential_over_https(tmp_path, monkeypatch):
    async def resolve(name):
        return ["127.0.0.1"]

    need(shutil.which("npm"), "npm")
    monkeypatch.setattr(routes, "resolve", resolve)
    git(tmp_path, "init", "-q", "--bare", "app.git")
    git(".", "init", "-q")
    git(".", "commit", "-qm", "First", "--allow-empty")
    with Host(tls=True, repositories=tmp_path) as host:
        name = f"api.test:{host.server_port}"
        host.url, login = f"https://{name}", f"https://x:$BOT@{name}"
        *results, warnings = await shell(
            {"network": ["api.test", host.name], "credentials": {"BOT": "api.test"}},
            f"{PYTHON} -m pip install -q --no-compile --target deps -i {login}/private/simple greet",
            "echo {} > package.json; npm install --fetch-retries 0 --no-audit --no-update-notifier "
            f"greet --registry {host.url}/private/npm/ --//{name}/:_authToken=$BOT",
            f"git push -q {login}/git/app.git HEAD:refs/heads/fix",
        )
    assert Path("deps/greet.py").exists() and Path("node_modules/greet").exists(), "\n".join(results)
    assert (git(tmp_path / "app.git", "log", "--format=%s", "fix"), warnings) == ("First\n", [])


async def test_the_machines_own_proxy_is_used_and_its_password_stays_outside(monkeypatch):
    heads = []

    async def pipe(reader, writer):
        while data := await reader.read(65536):
            writer.write(data)
        writer.close()

    async def upstream(reader, writer):
        heads.append(head := (await reader.readuntil(b"\r\n\r\n")).decode())
        if not head.startswith("CONNECT"):
            writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 8\r\n\r\nproxied\n")
            return writer.close()
        far_reader, far_writer = await asyncio.open_connection(*api.server_address)
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        return await asyncio.gather(pipe(reader, far_writer), pipe(far_reader, writer))

    async def resolve(name):
        if name != "127.0.0.1":
            raise socket.gaierror  # only that proxy knows these names
        return [name]

    monkeypatch.setattr(routes, "resolve", resolve)
    with Host(tls=True) as api, Host() as near:
        async with await asyncio.start_server(upstream, "127.0.0.1", 0) as server:
            monkeypatch.setenv(
                "ALL_PROXY", f"http://me:pw-83kd0a1x@127.0.0.1:{server.sockets[0].getsockname()[1]}"
            )
            sandbox = {"network": ["*.test", near.name], "credentials": {"BOT": ["api.test", near.name]}}
            urls = f"https://api.test/private/a http://plain.test/b {near.url}/private/c"
            results = await shell(sandbox, f"env > env; curl -sS {BEARER} {urls}")
    assert results == ("hello\nproxied\nhello\n", [])
    assert [head.split()[1] for head in heads] == ["api.test:443", "http://plain.test:80/b"]
    assert all(base64.b64encode(b"me:pw-83kd0a1x").decode() in head and TOKEN not in head for head in heads)
    assert "pw-83kd0a1x" not in Path("env").read_text()


@pytest.mark.parametrize(
    ("listed", "target", "answers", "dialled"),
    [
        ("a.test", "A.TEST.:8443", "8.8.8.8", "8.8.8.8"),
        ("a.test:443", "a.test:444", "8.8.8.8", "unlisted"),
        ("a.test", "b.a.test:443", "8.8.8.8", "unlisted"),
        ("*.a.test", "c.b.a.test:443", "8.8.8.8", "8.8.8.8"),
        ("*.a.test", "a.test:443", "8.8.8.8", "unlisted"),
        ("*.a.test", "evila.test:443", "8.8.8.8", "unlisted"),
        ("*.a.test", "b.a.test:443", "10.0.0.1 8.8.8.8", "8.8.8.8"),
        ("*.a.test", "b.a.test:443", "10.0.0.1 127.0.0.1 ::1 ::ffff:10.0.0.1 fd00::1 0.0.0.0", "private"),
        ("*.a.test 10.0.0.1", "b.a.test:443", "10.0.0.1", "10.0.0.1"),
        ("*.a.test 10.0.0.1:80", "b.a.test:443", "10.0.0.1", "private"),
        ("mirror.test", "mirror.test:443", "10.0.0.1", "10.0.0.1"),
        (
            "a.test",
            "a.test:80",
            "169.254.169.254 fe80::1 100.100.100.200 fd00:ec2::254 168.63.129.16",
            "private",
        ),
        ("mirror.test", "mirror.test:443", "127.0.0.1 ::1", "private"),
        ("localhost:80", "localhost:80", "10.0.0.1 127.0.0.1", "127.0.0.1"),
        ("*", "2130706433:80", "127.0.0.1", "private"),
        ("*", "[::ffff:169.254.169.254]:80", "", "private"),
        ("::1", "[0::1]:80", "", "::1"),
    ],
)
async def test_which_address_is_connected_to(monkeypatch, listed, target, answers, dialled):
    """The resolver and the connector are stubs, and no socket can be made, so nothing is sent."""
    lookups, dials = [], []

    async def resolve(name):
        lookups.append(name)
        return answers.split()

    async def dial(address, port):
        dials.append(address)

    network = sandbox_of({"network": listed.split()}).network
    with monkeypatch.context() as stubs:
        for owner, name, stub in [(routes, "resolve", resolve), (routes, "dial", dial)]:
            stubs.setattr(owner, name, stub)
        for name in ("socket", "getaddrinfo"):
            stubs.setattr(socket, name, None)
        if dialled in ("unlisted", "private"):
            with pytest.raises(routes.Refused, match="private" if dialled == "private" else "it is not in"):
                await routes.connect(network, host_of(target))
        else:
            await routes.connect(network, host_of(target))
    assert dials == ([] if dialled in ("unlisted", "private") else [dialled])
    assert len(lookups) == (dialled != "unlisted" and bool(answers))


@pytest.mark.parametrize(
    ("sandbox", "visible"),
    [
        (True, "bin/tool .cache/uv/a linked/b notes"),
        ({}, ""),
        ({"read": ["~/.cache/uv", "~/linked", "~/absent"]}, ".cache/uv/a linked/b"),
        ({"read": ["~/.config", "~/.npmrc", "~/.ssh/known_hosts"]}, ".npmrc .ssh/known_hosts"),
    ],
)
async def test_what_shows_of_the_home_folder(home, monkeypatch, sandbox, visible):
    stores = ".aws/credentials .ssh/id .ssh/known_hosts .npmrc .config/gh/hosts.yml .netrc kube.yml"
    (home / "real").mkdir()
    (home / "linked").symlink_to("real")
    monkeypatch.setenv("KUBECONFIG", str(home / "kube.yml"))
    for name in (names := f"bin/tool .cache/uv/a linked/b notes {stores}").split():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(f"{name} ")
    result, _ = await shell(sandbox, f"cd; cat {names} 2>/dev/null; touch bin/new 2>/dev/null; echo")
    assert sorted(result.split()) == sorted(visible.split())
    assert not (home / "bin/new").exists()


async def test_a_workspace_in_the_home_folder_is_kept_and_cannot_uncover_a_store(home):
    (home / ".config/gh").mkdir(parents=True)
    (home / ".config/gh/hosts.yml").write_text("made up")
    (home / "app").mkdir()
    await shell({}, "echo kept > file", workspace=home / "app")
    *results, _ = await shell(True, "mv .config moved", "cat */gh/* .config/gh/* app/file", workspace=home)
    assert ("kept" in results[1], "made up" in results[1]) == (True, False)


async def test_a_unix_socket_of_another_program_is_out_of_reach(home):
    with socket.create_server(str(home / "made-up.sock"), family=socket.AF_UNIX):
        code = "import socket, sys; socket.socket(socket.AF_UNIX).connect(sys.argv[1])"
        command = f"{sys.executable} -c '{code}' ~/made-up.sock && echo reached"
        assert (await shell(False, command))[0] == "reached\n"
        assert "Exit code 1" in (await shell(True, command))[0]


@pytest.mark.parametrize("own", [False, "wider"])
async def test_a_sub_agent_and_a_check_get_no_more_than_the_sandbox_above_them(home, own):
    (home / ".netrc").write_text("made up")
    with Host("127.0.0.2") as api, Host("127.0.0.2") as other:
        script = f"curl -sf {BEARER} {api.url}/private/$0; curl -s {other.url}; cat ~/.netrc >> seen; true"
        Path("try.sh").write_text(script.replace("$0", "$1"))
        wider = own and with_token(api, other) | {"read": ["~/.netrc"]}
        child = agent_with(wider, "sh try.sh child", name="child")
        model = ScriptedModel(call("dispatch_agent", agent="child", task="Go"), "Done.")
        tools = [{"shell": {"sandbox": with_token(api) | {"read": ["~"]}}}]
        await Agent(
            model, tools=tools, agents=[child], permissions=ANYTHING, done_when="sh try.sh check"
        ).run("Go")
    assert [(each.split()[1], TOKEN in each) for each in api.requests] == [
        ("/private/child", True),
        ("/private/check", True),
    ]
    assert (other.connections, Path("seen").read_text()) == (0, "")


async def test_a_run_that_goes_on_with_a_wider_sandbox_is_warned():
    def agent(sandbox):
        model = ScriptedModel(call("shell", command="true"), "Done.")
        return Agent(model, tools=[{"shell": {"sandbox": sandbox}}])

    run = (await agent({}).run("Go")).run
    await agent({"network": ["localhost:8080"], "read": ["~/a"]}).resume(run)
    [warning] = [each.text for each in await Runs().events(run) if isinstance(each, e.Noted)]
    assert "'network: localhost:8080' is new; 'read: ~/a' is new" in warning


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sandbox": {"netwrok": []}}, "Did you mean 'network'"),
        ({"sandbox": {"network": ["https://a.test/simple"]}}, "no scheme or path"),
        ({"sandbox": {"network": ["a.test:70000"]}}, "no scheme or path"),
        ({"sandbox": {"network": True}}, "cannot hold True"),
        ({"sandbox": {"read": ["notes"]}}, "starts with ~/"),
        ({"sandbox": {"credentials": ["BOT"]}}, "maps the name"),
        ({"sandbox": {"credentials": {"BOT": "a.test"}}}, "Add that to"),
        ({"sandbox": {"network": "*", "credentials": {"BOT": "*"}}}, "any host"),
        ({"sandbox": {"network": "a.test", "credentials": {"BOT": "a.test"}}, "env": "BOT"}, "out of 'env'"),
        ({"sandbox": {"network": "a.test", "credentials": {"UNSET": "a.test"}}}, "UNSET is not set"),
    ],
)
async def test_a_wrong_option_says_what_to_do(options, message):
    with pytest.raises(ConfigError, match=message):
        await Agent(ScriptedModel("Done."), tools=[{"shell": options}]).run("Go")
