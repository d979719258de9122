# The MCP reference servers, an old release of the Python SDK, and the conformance suite, which needs
# Node 22. Tests look for them in .ci/cache/mcp.
mcp_setup() {
    local home="$PWD/.ci/cache/mcp"
    local npm_packages="@modelcontextprotocol/conformance@0.1.16
        conformance-next@npm:@modelcontextprotocol/conformance@0.2.0-alpha.12
        @modelcontextprotocol/server-everything@2026.8.31
        @modelcontextprotocol/server-filesystem@2026.8.31"
    local node="nodejs=22.22.3" before="2026-12-25" stamp # the date pins npm's dependencies
    stamp="$home $node $before $npm_packages $(cat .ci/setup/mcp-servers.txt .ci/setup/mcp-old.txt)"
    if [ "$(cat "$home/installed" 2>/dev/null)" = "$stamp" ]; then return 0; fi
    rm -rf "$home" && mkdir -p "$home" &&
        micromamba create -q -y -p "$home/node" -c conda-forge "$node" &&
        PATH="$home/node/bin:$PATH" npm install --prefix "$home" --before="$before" \
            --no-audit --no-fund --loglevel=error $npm_packages &&
        python3 -m venv "$home/python" &&
        "$home/python/bin/pip" install -qq --disable-pip-version-check -r .ci/setup/mcp-servers.txt &&
        python3 -m venv "$home/old" &&
        "$home/old/bin/pip" install -qq --disable-pip-version-check -r .ci/setup/mcp-old.txt &&
        printf '%s' "$stamp" >"$home/installed"
}
mcp_setup
