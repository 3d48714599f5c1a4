"""The route that parses the page's Markdown."""

import html
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from finback.server.web_ui import route
from finback.server.web_ui.markdown import render

LINK = 'title="{0}" target="_blank" rel="noopener noreferrer"'
MARKDOWN = {
    "# Title": "<h3>Title</h3>",
    "**a *b*** ~~c~~ `*d*`": "<p><strong>a <em>b</em></strong> <s>c</s> <code>*d*</code></p>",
    r"a_b_c \*e\* **open": "<p>a_b_c *e* **open</p>",
    "**杭**州": "<p><strong>杭</strong>州</p>",
    "```py\n  <b>\n\n\t# c\n```\nd": "<pre><code>  &lt;b&gt;\n\n\t# c</code></pre><p>d</p>",
    "    if a:\n        b": "<pre><code>if a:\n    b</code></pre>",
    "1. a\n   ```\n   b\n     c\n   ```": '<ol start="1"><li><p>a</p>'
    "<pre><code>b\n  c</code></pre></li></ol>",
    "> a\n---": "<blockquote><p>a</p></blockquote><hr></hr>",
    "a | b\n-|:-:": '<table><thead><tr><th>a</th><th class="center">b</th></tr></thead></table>',
    r"**C:\a\b**": r"<p><strong>C:\a\b</strong></p>",
    "![a](mailto:b)": f'<p><a href="mailto:b" {LINK.format("mailto:b")}>a</a></p>',
    "See http://localhost/a_b_.": '<p>See <a href="http://localhost/a_b_" '
    f"{LINK.format('http://localhost/a_b_')}>http://localhost/a_b_</a>.</p>",
}
LITERAL = [
    r"C:\Users\me\.ssh\*.pub and C:\Program Files\_old\__init__.py",
    r"\\server\share\#1 and ..\src\*.c, %TEMP%\x\[a].log or D:\$Recycle.Bin",
    "2*a*b, x**2 + y**2, (a)*(b)*c and 2 * 3 * 4",
    "def f(a):\n    if a:\n        return 1",
    "make \\\n  all",
    "It costs $5, or $6 with tax, and $HOME is not $PATH",
    "setup.py and main.rs",
    "[1]: http",
    r"$\frac{$, \(x^\), \(\def\a{b}\a\) and \(open",
    "<b>a</b> <!-- b --> <script>c</script>",
    "[a](javascript:b) [a](JaVaScRiPt:b) <javascript:b> ![a](data:image/png;base64,b) [a](/status)",
]
FORMULAS = {
    r"$a*b_1$": ("inline", "a*b1"),
    r"So \( \alpha < \{b\} \).": ("inline", "\N{GREEK SMALL LETTER ALPHA}<{b}"),
    r"So $$ \frac12 $$.": ("block", "12"),
    "So:\n\\[\na\n=\nb\n+ c\n\\]\nThen": ("block", "a=b+c"),
    "- So:\n  $$\n  a\n  + c\n  $$": ("block", "a+c"),
    r"\[\begin{aligned}a&=b\\c&=d\end{aligned}\]": ("block", "a=bc=d"),
    r"$\text{<img>&lt;}$": ("inline", "<img>&lt;"),
}
PIECES = st.sampled_from(
    [
        *("\n", "\n", "\n\n", "\r\n", " ", "    ", "a", "2", ". ", "- ", "> ", "#", "```", "|"),
        *("*", "_", "-", "=", "$", "$$", r"\[", r"\]", r"\(", r"\)", "\\", "[", "](http://a)", "!"),
        *("{", "}", "^", "&", r"\frac", r"\left(", r"\begin{cases}", r"\sqrt", "C:", "&#0;"),
    ]
)


def as_html(nodes):
    parts = []
    for node in nodes:
        if isinstance(node, str):
            parts.append(html.escape(node, quote=False))
        else:
            attributes = "".join(f' {name}="{text}"' for name, text in node["attributes"].items())
            parts.append(f"<{node['tag']}{attributes}>{as_html(node['children'])}</{node['tag']}>")
    return "".join(parts)


def rendered(server, text):
    return as_html(server.http.post("/page/markdown", json={"text": text}).json()["blocks"])


@pytest.mark.parametrize("text", MARKDOWN)
def test_markdown_becomes_elements(server, text):
    assert rendered(server, text) == MARKDOWN[text]


@pytest.mark.parametrize("text", LITERAL)
def test_what_is_not_markdown_keeps_every_character(server, text):
    assert rendered(server, text) == f"<p>{html.escape(text, quote=False)}</p>"


@pytest.mark.parametrize("text", FORMULAS)
def test_formulas_become_mathml(server, text):
    ((display, inside),) = re.findall('<math display="(.*?)">(.*?)</math>', rendered(server, text))
    assert (display, html.unescape(re.sub("<.*?>", "", inside))) == FORMULAS[text]


def test_a_formula_cannot_link_or_style(server):
    result = rendered(server, r"$\href{javascript:a}{b} \style{color:red}{c} \class{banner}{d}$")
    assert re.findall(r"(\w+)=", result) == ["display"]


@settings(max_examples=300, derandomize=True, database=None, deadline=None)
@given(st.lists(st.lists(PIECES, max_size=12).map("".join), min_size=2, max_size=5))
def test_a_text_rendered_as_it_grows_equals_the_whole(parts):
    settled, source = [], ""
    for part in parts:
        source += part
        rendering = render(source, route.MAX_CPU_S)
        settled += rendering.blocks[: rendering.settled_blocks]
        source = "".join(source.splitlines(keepends=True)[rendering.settled_lines :])
    blocks = settled + rendering.blocks[rendering.settled_blocks :]
    assert as_html(blocks) == as_html(render("".join(parts), route.MAX_CPU_S).blocks)


def test_size_nesting_and_time_are_bounded(server, monkeypatch):
    def refusal(text):
        response = server.http.post("/page/markdown", json={"text": text})
        return response.status_code, response.json()["error"]["message"]

    assert refusal("a" * route.MAX_BYTES) == (413, "Markdown may have at most 256 KiB.")
    for depth in (300, 2000):
        assert refusal("*a " * depth + "b* " * depth) == (
            400,
            "This Markdown is nested too deeply.",
        )
    monkeypatch.setattr(route, "MAX_CPU_S", 0.001)
    assert refusal("[a " * 50_000) == (400, "This Markdown takes over 0.001 s to parse.")


def test_parsing_is_not_a_generation(server):
    def generations():
        return re.search("finback_request_seconds_count.*", server.http.get("/metrics").text)[0]

    before = generations(), len(server.stage.served)
    assert rendered(server, "a") == "<p>a</p>"
    assert (generations(), len(server.stage.served)) == before
