"""The README's chart."""

STYLE = (
    "text{font:14px system-ui,sans-serif;fill:#59636e}.ours{font-weight:600}"
    "rect{fill:#8c959f}rect.ours{fill:#1f883d}"
    "@media(prefers-color-scheme:dark){text{fill:#9198a1}}"
)
TITLE = "CPU a turn over 200 turns, in ms. Treadle journals to disk; the others keep nothing."


def bars(values):
    scale, rows = 440 / max(values.values()), []
    for index, (name, value) in enumerate(sorted(values.items(), key=lambda item: item[1])):
        top, width, kind = 36 + 28 * index, value * scale, "ours" if name == "treadle" else "peer"
        rows.append(
            f'<text class="{kind}" x="110" y="{top + 14}" text-anchor="end">{name}</text>'
            f'<rect class="{kind}" x="120" y="{top}" width="{width:.1f}" height="18" rx="2"/>'
            f'<text class="{kind}" x="{126 + width:.1f}" y="{top + 14}">{value:.1f}</text>'
        )
    head = f'<svg xmlns="http://www.w3.org/2000/svg" width="640" height="{40 + 28 * len(rows)}" role="img">'
    return "\n".join([head, f"<style>{STYLE}</style>", f'<text y="16">{TITLE}</text>', *rows, "</svg>\n"])
