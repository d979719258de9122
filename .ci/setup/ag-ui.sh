# AG-UI's official client. Tests look for it in .ci/cache/ag-ui.
ag_ui_setup() {
    local home="$PWD/.ci/cache/ag-ui" package="@ag-ui/client@1.0.5"
    if [ "$(cat "$home/installed" 2>/dev/null)" = "$package" ]; then return 0; fi
    rm -rf "$home" && mkdir -p "$home" &&
        npm install --prefix "$home" --no-audit --no-fund --loglevel=error "$package" &&
        printf '%s' "$package" >"$home/installed"
}
ag_ui_setup
