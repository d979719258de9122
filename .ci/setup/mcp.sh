# The MCP reference servers, an old release of the Python SDK, and the conformance suite, which needs
# Node 22. Tests look for them in .ci/cache/mcp.
mcp_setup() {
    local home="$PWD/.ci/cache/mcp"
    local npm_packages="@modelcontextprotocol/conformance@0.1.16
        conformance-next@npm:@modelcontextprotocol/conformance@0.2.0-alpha.12
        @modelcontextprotocol/server-everything@2026.8.31
        @modelcontextprotocol/server-filesystem@2026.8.31"
    local python_packages="mcp-server-git==2026.10.19 mcp-server-time==2026.10.19"
    local old_packages="mcp==1.6.0 pydantic==2.10.6 pydantic-settings==2.8.1 starlette==0.46.1 sse-starlette==2.2.1"
    local stamp="$home $npm_packages $python_packages $old_packages"
    if [ "$(cat "$home/installed" 2>/dev/null)" = "$stamp" ]; then return 0; fi
    rm -rf "$home" && mkdir -p "$home" &&
        micromamba create -q -y -p "$home/node" -c conda-forge 'nodejs=22' &&
        PATH="$home/node/bin:$PATH" npm install --prefix "$home" --no-audit --no-fund --loglevel=error $npm_packages &&
        python3 -m venv "$home/python" &&
        "$home/python/bin/pip" install -qq --disable-pip-version-check $python_packages &&
        python3 -m venv "$home/old" &&
        "$home/old/bin/pip" install -qq --disable-pip-version-check $old_packages &&
        printf '%s' "$stamp" >"$home/installed"
}
mcp_setup
