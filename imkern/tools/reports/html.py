"""A document as one HTML page, with no scripts or outside resources."""

import base64
import html
import tempfile
from collections.abc import Sized
from pathlib import Path

from imkern.runtime.display import printable
from imkern.runtime.storage.files import staged_text
from imkern.tools.reports.document import Block, Document, Figure, Items, Table

_LISTED = 200  # rows of a table, or items of a list
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_VERDICTS = {True: "good", False: "mixed", None: "plain"}
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1c1f23; background: #fff;
       max-width: 56rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: break-word }
h1 { font-size: 1.3rem; padding: .7rem 1rem; border-left: .4rem solid; background: #f1f3f5 }
h1.good { background: #e6f4ea; border-color: #1e7e34 }
h1.mixed { background: #fff4dc; border-color: #b26a00 }
h2 { font-size: 1.15rem; margin: 2rem 0 .5rem }
.table { overflow-x: auto; margin: 1rem 0 }
table { border-collapse: collapse; width: 100%; font-size: .9rem }
th, td { text-align: left; vertical-align: top; padding: .3rem .8rem .3rem 0;
         border-bottom: 1px solid #dde1e6; max-width: 26rem; unicode-bidi: plaintext }
img { max-width: 100%; width: 40rem }
"""


def _escaped(text: object) -> str:
    return html.escape(printable(text))


def _element(name: str, text: object) -> str:
    return f"<{name}>{_escaped(text)}</{name}>"


def _rest(listed: Sized) -> str:
    more = len(listed) - _LISTED
    return _element("p", f"The JSON report has the other {more:,}.") if more > 0 else ""


def _markup(block: Block) -> str:
    match block:
        case str():
            return _element("p", block)
        case Items():
            items = "\n".join(_element("li", text) for text in block.texts[:_LISTED])
            return f"<ul>\n{items}\n</ul>{_rest(block.texts)}"
        case Table():
            rows = [[_element("th", name) for name in block.header]]
            rows += [[_element("td", cell) for cell in row] for row in block.rows[:_LISTED]]
            body = "\n".join(f"<tr>{''.join(cells)}</tr>" for cells in rows if cells)
            return f'<div class="table"><table>\n{body}\n</table></div>{_rest(block.rows)}'
        case Figure():
            with tempfile.TemporaryDirectory() as folder:
                block.draw(png := Path(folder, "figure.png"))
                data = base64.b64encode(png.read_bytes()).decode()
            description = _escaped(block.description)
            return f'<p><img alt="{description}" src="data:image/png;base64,{data}"></p>'


def write(document: Document, path: Path) -> None:
    lines = [
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        _element("title", document.title),
        f"<style>{_STYLE}</style>",
        f'<h1 class="{_VERDICTS[document.good]}">{_escaped(document.title)}</h1>',
    ]
    for section in document.filled_sections():
        if section.heading:
            lines.append(_element("h2", section.heading))
        lines += map(_markup, section.blocks)
    with staged_text(path) as file:
        file.write("\n".join([*lines, "</html>\n"]))
