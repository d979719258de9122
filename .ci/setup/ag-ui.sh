# AG-UI's official client. Tests look for it in .ci/cache/ag-ui.
ag_ui_setup() {
    local home="$PWD/.ci/cache/ag-ui" package="@ag-ui/client@1.0.5"
    if [ "$(cat "$home/installed" 2>/dev/null)" = "$package" ]; then return 0; fi
    if ! command -v npm >/dev/null; then
        apt-get update -qq &&
            DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends npm || return
    fi
    # The date pins its dependencies.
    rm -rf "$home" && mkdir -p "$home" &&
        npm install --prefix "$home" --before=2026-12-25 --no-audit --no-fund --loglevel=error "$package" &&
        printf '%s' "$package" >"$home/installed"
}
ag_ui_setup
