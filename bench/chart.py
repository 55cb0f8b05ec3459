"""Draws groups of bars as SVG, each group to a scale of its own."""

from html import escape

COLOURS = ["#0969da", "#bc6c25", "#8c959f", "#8250df"]
LABEL_WIDTH, BAR_WIDTH, NUMBER_WIDTH = 270, 420, 50
BAR_HEIGHT, GAP, MARGIN, LEGEND_WIDTH = 13, 12, 12, 130


def text(x: float, y: float, words: str) -> str:
    return f'<text x="{x:.0f}" y="{y + BAR_HEIGHT - 3}">{escape(words)}</text>'


def bar(x: float, y: float, width: float, series: int, label: str) -> str:
    colour = COLOURS[series % len(COLOURS)]
    shape = f'<rect x="{x}" y="{y}" width="{width:.0f}" height="{BAR_HEIGHT - 2}" fill="{colour}"/>'
    return shape + text(x + width + 4, y, label)


def bar_chart(unit: str, groups: dict[str, dict[str, float]]) -> str:
    """`groups` gives each group's title its value in each series."""
    names = list(dict.fromkeys(name for values in groups.values() for name in values))
    lines = [text(MARGIN, MARGIN, unit)]
    for index, name in enumerate(names):
        lines.append(bar(LABEL_WIDTH + index * LEGEND_WIDTH, MARGIN, BAR_HEIGHT, index, name))
    y = MARGIN + BAR_HEIGHT
    for title, values in groups.items():
        y += GAP
        lines.append(text(MARGIN, y, title))
        for name, value in values.items():
            width = BAR_WIDTH * value / max(values.values())
            lines.append(bar(LABEL_WIDTH, y, width, names.index(name), f"{value:.1f}"))
            y += BAR_HEIGHT
    size = f'width="{LABEL_WIDTH + BAR_WIDTH + NUMBER_WIDTH}" height="{y + MARGIN}"'
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    )
    return "\n".join([opening, f'<rect {size} fill="white"/>', *lines, "</svg>\n"])
