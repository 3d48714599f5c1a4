"""The model's slips in tool markup: which are repaired, and that none runs the wrong call."""

import json
import random
import re
import sys

import pytest

from finback.chat.parser import ReplyParser
from finback.chat.prompt import Prompt
from finback.chat.reply import Reply
from support.dsml import block, invoke, respelled
from support.marks import long

STRING, INTEGER = {"type": "string"}, {"type": "integer"}


def takes(*required, **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


SCHEMAS = {
    "shell": takes("command", command=STRING, folder=STRING),
    "write": takes("path", "text", path=STRING, text=STRING),
    "read": takes("path", path=STRING, start=INTEGER, note={"type": ["string", "null"]}),
    "edit": takes("changes", changes={"type": "array"}, options={"type": "object"}),
    "finish": takes(),
    "list": takes(path=STRING, type=STRING, all={"type": "boolean"}),
    "run": takes("arguments", arguments={"type": "object"}),
    "todo.set": {
        "anyOf": [{"$ref": "#/$defs/id"}, takes("due", due={"$ref": "#/$defs/text"})],
        "$defs": {"id": takes("id", id=INTEGER), "text": STRING},
    },
    "loop": {"anyOf": [{"$ref": "#"}, {"$ref": "#"}]},
}
BLOCK, END_BLOCK = "<｜DSML｜tool_calls>", "</｜DSML｜tool_calls>"
END_CALL, END = "</｜DSML｜invoke>", "</｜DSML｜parameter>"
SHELL = '<｜DSML｜invoke name="shell">'
LS, PWD = ("shell", {"command": "ls"}), ("shell", {"command": "pwd"})
MAKE = ("shell", {"command": "make", "folder": "api"})
FINISH = ("finish", {})


def argument(name, string="true"):
    return f'<｜DSML｜parameter name="{name}" string="{string}">'


def with_body(name, body):
    return f'\n\n{BLOCK}\n<｜DSML｜invoke name="{name}">\n{body}\n{END_CALL}\n{END_BLOCK}'


def bare(text):
    return text.replace("｜DSML｜", "")


def in_block(text):
    return f"\n\n{BLOCK}\n{text}\n{END_BLOCK}"


def running(text):
    """Return a call whose command is written as `text`, with one closing tag after it."""
    return block(("shell", {"command": text}))


def untyped(*calls):
    return re.sub(' string="(true|false)"', "", block(*calls))


def parse(tokenizer, text, *, thinking=False, cut_off=False):
    tokens = tokenizer.encode(text, markers=True) if isinstance(text, str) else text
    parser = ReplyParser(tokenizer, Prompt([], thinking, tools=True, schemas=SCHEMAS))
    deltas = [delta for token in tokens for delta in parser.push(token)]
    return Reply.join(deltas + parser.finish(cut_off=cut_off)), parser.finish_reason


def parse_respelled(tokenizer, text, **options):
    """Parse V4's markup in the tokenizer's own spelling."""
    return parse(tokenizer, respelled(text, tokenizer), **options)


def runnable(reply):
    calls = []
    for call in reply.tool_calls:
        try:
            calls.append((call.name, json.loads(call.arguments)))
        except ValueError:
            assert call is reply.tool_calls[-1]
    return calls


@pytest.fixture(params=["small", "real", "small_v41", "real_v41"])
def tokenizer(request):
    """Vocabularies that cut a reply at nearly every byte, and where the model does."""
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize(
    ("text", "calls"),
    [
        (block(MAKE).replace(END, "", 1), [MAKE]),
        (block(MAKE, PWD).replace(END, ""), [MAKE, PWD]),
        (block(LS).replace(END + "\n", ""), [LS]),
        *((block(MAKE).replace(END, slip), [MAKE]) for slip in (END[:-1], "</｜DSML｜>")),
        (block(MAKE).replace(END, "</parameter>"), [MAKE]),
        (block(MAKE).replace(END, "<｜DSML｜parameter>"), [MAKE]),
        (block(MAKE).replace(END, f"{END}\n{END}"), [MAKE]),
        (block(MAKE).replace("parameter", "param"), [MAKE]),
        (block(MAKE).replace("name=", "nmae=").replace("string=", "strng="), [MAKE]),
        (block(MAKE).replace('"', "'"), [MAKE]),
        (block(MAKE).replace("｜tool_calls", "｜ calls"), [MAKE]),
        (block(LS, PWD).replace("invoke", "invok"), [LS, PWD]),
        (block(MAKE, PWD).replace("｜DSML｜", "｜｜DSML｜｜"), [MAKE, PWD]),
        (block(LS).replace("true", "false"), [LS]),
        (block(LS, PWD).replace(END_CALL, "</invoke>"), [LS, PWD]),
        (block(LS).replace("｜DSML｜tool_calls", "tool_calls"), [LS]),
        (block(LS).replace(SHELL, f"{SHELL}\n{SHELL}"), [LS]),
        (block(LS).replace(argument("command"), argument("command") * 2), [LS]),
        (block(LS) + f"\n{END}\n{END_CALL}\n{END_BLOCK}\n", [LS]),
        (block(FINISH, LS).replace(f'">\n{END_CALL}', '" />'), [FINISH, LS]),
        (block(("shell", {"command": "12"})).replace("true", "invalid"), None),
        (untyped(("shell", {"command": "12"})), None),
        (untyped(("read", {"path": "true", "start": 3})), [("read", {"path": "true", "start": 3})]),
        (untyped(("todo.set", {"due": "3"})), [("todo.set", {"due": "3"})]),
        (untyped(("todo.set", {"id": 3}), ("loop", {})), [("todo.set", {"id": 3}), ("loop", {})]),
        (with_body("shell", '{"command": "ls"}'), [LS]),
        (with_body("shell", '{"name": "shell", "arguments": {"command": "ls"}}'), [LS]),
        (block(("shell", {"arguments": '{"command": "ls"}'})), [LS]),
        (block(("shell", {"input": {"arguments": {"command": "ls"}}})), [LS]),
        (block(("finish", {"arguments": {}})), [FINISH]),
        (block(("run", {"arguments": {"a": 1}})), [("run", {"arguments": {"a": 1}})]),
    ],
)
def test_a_slip_with_one_reading_is_repaired(tokenizer, text, calls):
    reply, end = parse_respelled(tokenizer, text)
    calls = calls or [("shell", {"command": "12"})]
    assert (runnable(reply), reply.content, end) == (calls, "", "tool_calls")


@pytest.mark.parametrize(
    "text",
    [
        block(MAKE).replace(END + "\n", "", 1),
        block(MAKE).replace(END, "", 1).replace("folder", "command"),
        block(MAKE).replace(END, "", 1).replace("folder", "elsewhere"),
        block(MAKE).replace(END, "</command>", 1),
        block(MAKE).replace(argument("folder"), ""),
        block(MAKE).replace(argument("command"), ""),
        block(MAKE).replace("folder", "foldr"),
        block(MAKE).replace(SHELL, ""),
        block(LS, PWD).replace(f"{END_CALL}\n{SHELL}", ""),
        block(LS).partition(END)[0],
        block(LS).replace(END, END * 2),
        block(LS).replace('"true">ls', '"ls">'),
        block(FINISH, FINISH).replace(END_CALL, "", 1),
        block(("shell", {})).replace(f'">\n{END_CALL}', '"/>'),
        block(("shell", {"arguments": "ls"})),
        block(("shell", {"arguments": {"folder": "api"}})),
        block(("write", {"path": "a", "text": f"{END}\n{END_CALL}\n{END_BLOCK}\nmore"})),
        untyped(("read", {"path": "a", "note": None})),
        untyped(("read", {"path": "a", "start": "first"})),
        with_body("shell", '{"command": 1}'),
        with_body("shell", '{"command": "ls", "command": "rm"}'),
        with_body("shell", '{"command": "ls"'),
    ],
)
def test_a_slip_without_one_reading_runs_nothing_and_shows_nothing(tokenizer, text):
    reply, end = parse_respelled(tokenizer, text)
    assert (runnable(reply), reply.content) == ([], "")
    assert end != "tool_calls"


@pytest.mark.parametrize(
    "text",
    [
        # Tags have lost their marker.
        running(bare(f"make{END}\n{argument('folder')}api")),
        running(bare(f"make{END}{argument('folder')}api")),
        running(bare(f"make\n{argument('folder')}api")),
        running('make\n<|DSML|parameter name="folder">api'),
        running(bare(f"cd a{END}\n{END_CALL}\n{SHELL}\n{argument('command')}rm *")),
        in_block(invoke(*LS) + bare(f"\n{argument('folder')}api{END}\n{END_CALL}")),
        f"\n\n{BLOCK}\n{bare(invoke(*LS))}",
        block(LS).replace(BLOCK, "<｜DSML｜>").replace(SHELL, bare(SHELL)),
        block(LS, PWD).replace("｜DSML｜", "", 4),
        # A closing tag is dropped, or written a second time.
        block(("write", {"path": f"a {argument('text')}\nb"})),
        block(("write", {"path": f"a `{argument('text')}` b"})),
        running(f'rm {argument("folder")}"a b"'),
        running(f"echo 'a'{argument('folder')}'b'"),
        running(f"echo `a` {argument('folder')} b"),
        running(f"ls {argument('purpose')}List"),
        running(f"ls\n{argument('purpose')}\nList"),
        running(f"ls{argument('folder')}api{END}\n"),
        running("ls</｜DSML｜param"),
        running("ls</｜DSML｜param>\napi"),
        block(LS).replace(END, "").replace(END_CALL, ""),
        block(LS).replace(END, "").replace(END_CALL, "</｜DSML｜"),
        block(LS).replace(BLOCK, bare(BLOCK)).replace(SHELL, SHELL[:-1]),
        f"{argument('command')}ls{END}\n{END_CALL}\n{invoke(*PWD)}",
        running(f"ls{END_CALL}"),
        running(f"ls{END_CALL}\n"),
        # Arguments stand outside their tags.
        in_block('<｜DSML｜invoke name="list"/>\n{"path": "a"}'),
        in_block('<｜DSML｜invoke name="list"/>\n<path>a</path>'),
        in_block(invoke("list", {}) + '\n{"path": "a"}'),
        in_block('<｜DSML｜invoke name="list" path="a"/>'),
        in_block('<｜DSML｜invoke name="list" type="folder"/>'),
        in_block(f'<｜DSML｜invoke name="list" path="a"/>\n{invoke(*LS)}'),
        f'\n\n{BLOCK}\n{{"name": "shell", "arguments": {{"command": "ls"}}}}',
        # What is announced as JSON is not, and the schema takes no string.
        with_body("list", f"{argument('all', 'false')}False{END}"),
        with_body("edit", f'{argument("changes", "false")}["a", "b"{END}'),
    ],
)
def test_a_call_that_could_run_wrongly_ends_the_reply_as_refused(tokenizer, text):
    reply, end = parse_respelled(tokenizer, text)
    assert (runnable(reply), reply.content, end) == ([], "", "length")


QUOTATIONS = [
    f"grep '{argument('x')}' log",
    f"Look for `{argument('folder')}` in the log.",
    bare(f"An example:{block(MAKE, PWD)}\nThat is all."),
    '<bean>\n  <parameter name="size">\n  <parameter name="folder"/>\n</bean>',
    f"It opens with {argument('x')} and ends with {END}, as a rule.",
    f"Write `{SHELL}`, then `{argument('command')}ls{END}`.",
    f"An example:{block(MAKE, PWD)}\nThat is all.",
    f"```\n{invoke(*LS)}\n```\n",
    f"The end is\n{END_CALL}\n{END_BLOCK}\nand no more",
    "A ｜DSML｜ token, <think>a</think> and <parameter>b</parameter>.",
]


@pytest.mark.parametrize("text", QUOTATIONS)
def test_an_argument_may_quote_tags(tokenizer, text):
    text = respelled(text, tokenizer)
    calls = [("shell", {"command": text}), ("edit", {"changes": [text]}), LS]
    reply, end = parse_respelled(tokenizer, block(*calls))
    assert (runnable(reply), reply.content, end) == (calls, "", "tool_calls")


def test_an_argument_may_spell_any_markup_without_the_marker_token(small):
    text = f"a{END}\n{argument('folder')}b{END}\n{END_CALL}\n{END}"
    before, after = block(("shell", {"command": "@"})).split("@")
    tokens = small.encode(before, markers=True) + small.encode(text, markers=False)
    reply, _ = parse(small, tokens + small.encode(after, markers=True))
    assert runnable(reply) == [("shell", {"command": text})]


@pytest.mark.parametrize(
    "text",
    [
        f"It begins with {SHELL} and ends with {END_CALL}",
        f"{SHELL} is how it begins.",
        f"{BLOCK}\nis the outer tag.",
        'Write <｜DSML｜invoke name="finish"/> to finish.',
        f"Write {invoke(*LS)} to list.",
        f"Never send this: {invoke(*LS)}",
        f"Like `{block(LS, PWD).strip()}`.",
        f"Like this:\n```xml{block(LS, PWD)}\n```",
        f"An argument:\n{argument('command')}ls{END}\nSimple.",
    ],
)
def test_a_mention_is_text_and_a_call_may_follow_it(tokenizer, text):
    text = respelled(text, tokenizer)
    reply, end = parse_respelled(tokenizer, f"{text}</think>{text}", thinking=True)
    assert (reply, end) == (Reply(text, text, ()), "stop")
    reply, _ = parse_respelled(tokenizer, f"{text}</think>{text}{block(MAKE)}", thinking=True)
    assert (reply.reasoning, reply.content, runnable(reply)) == (text, text, [MAKE])


def test_a_call_that_the_reasoning_drafts_and_goes_past_does_not_run(tokenizer):
    draft = respelled(f"Perhaps{block(LS)}\nNo.", tokenizer)
    reply, _ = parse_respelled(tokenizer, f"{draft}</think>{block(PWD)}", thinking=True)
    assert (reply.reasoning, runnable(reply)) == (draft, [PWD])


@pytest.mark.parametrize(
    ("text", "content"),
    [
        ("a</think>b<think>c</think>d", "abcd"),
        ("It ends at `</think>`.", "It ends at `</think>`."),
        ("It ends at ``</think>``.", "It ends at ``</think>``."),
        ("Use `ls`</think>`ls` lists.", "Use `ls``ls` lists."),
        ("```\nls\n```</think>\nDone.", "```\nls\n```\nDone."),
        (f"Done.{END}\n{END_CALL}\n{END_BLOCK}\nMore?", "Done.\nMore?"),
        (f"Done{END_BLOCK}\nMore?", "Done\nMore?"),
        (f"Done.\n{END_CALL}\n{END_BLOCK}", "Done."),
        (f"Done.\n\n{BLOCK}\n{END_BLOCK}", "Done."),
    ],
)
def test_stray_structure_is_dropped(tokenizer, text, content):
    assert parse_respelled(tokenizer, text) == (Reply("", content, ()), "stop")


@pytest.mark.parametrize(
    "slip",
    [
        lambda text: block(MAKE, PWD),  # all of it as V4 spells it
        lambda text: text.replace("｜ calls", "｜ tool_calls"),
        lambda text: text.replace("｜ calls", "｜calls"),
        lambda text: text.replace("</｜DSML｜ ", "</｜DSML｜"),
        lambda text: text.replace("<｜DSML｜ ", "<｜DSML｜"),
        lambda text: text.replace("｜DSML｜", "｜｜DSML｜｜"),
        lambda text: text.replace("｜DSML｜ calls", " calls"),
        lambda text: text.replace("｜DSML｜ calls", "calls"),
    ],
)
def test_v41_may_slip_in_the_spelling_that_is_new_to_it(real_v41, slip):
    reply, end = parse(real_v41, slip(respelled(block(MAKE, PWD), real_v41)))
    assert (runnable(reply), reply.content, end) == ([MAKE, PWD], "", "tool_calls")


@pytest.mark.parametrize("marker", ["", "|DSML|", "||DSML||"])
def test_v41_does_not_run_an_argument_that_swallowed_tags_without_markers(real_v41, marker):
    lost = respelled(f"make{END}\n{argument('folder')}api", real_v41).replace("｜DSML｜", marker)
    reply, end = parse_respelled(real_v41, running(lost))
    assert (runnable(reply), reply.content, end) == ([], "", "length")


@pytest.mark.parametrize("text", ["<call>a</call>\n</call>", "<calls>\n<call/>\n</calls>\nSee."])
def test_xml_about_calls_is_text_to_v41(real_v41, text):
    call = ("shell", {"command": text})
    reply, _ = parse_respelled(real_v41, text + block(call))
    assert (reply.content, runnable(reply)) == (text, [call])


@pytest.mark.parametrize("text", QUOTATIONS)
def test_v41_quoting_the_tags_of_v4_is_never_misread(real_v41, text):
    calls = [("shell", {"command": "@", "folder": "api"}), LS]
    reply, _ = parse(real_v41, respelled(block(*calls), real_v41).replace("@", text))
    assert runnable(reply) in ([], [("shell", {"command": text, "folder": "api"}), LS])


TEXTS = ["ls", "", "12", "null", "a > b", 'echo "> x"', "<p>a</p>", "a\n  b\n", "\nc", '{"a": 1}']


def random_call(source, tokenizer):
    def text():
        return respelled(source.choice(QUOTATIONS if source.random() < 0.15 else TEXTS), tokenizer)

    name, required, optional = source.choice(
        [
            ("shell", {"command": text()}, {"folder": text()}),
            ("write", {"path": text(), "text": text()}, {}),
            ("read", {"path": text()}, {"start": 12, "note": source.choice([None, text()])}),
            ("edit", {"changes": [text()]}, {"options": {"changes": [1]}}),
            ("todo.set", {"due": text()}, {}),
            ("finish", {}, {}),
        ]
    )
    pairs = [*required.items(), *(pair for pair in optional.items() if source.random() < 0.6)]
    source.shuffle(pairs)
    return name, dict(pairs)


def damaged(source, tag):
    """Return a tag dropped, doubled, shortened or misspelt."""
    word = source.choice(list(re.finditer("[a-z_]{2,}", tag)))
    at = source.randrange(*word.span())
    pieces = re.findall("｜DSML｜|.", tag)
    cut = source.randrange(1, len(pieces))
    return source.choice(
        [
            "",
            tag + source.choice(["", "\n"]) + tag,
            "".join(pieces[:cut]),
            "".join(pieces[:cut] + pieces[cut + 1 :]),
            tag[: max(at, word.end() - 1 if tag[word.start() - 1] == '"' else at)]
            + tag[word.end() :],
            tag[:at] + source.choice("aexz") + tag[at + source.randrange(2) :],
            bare(tag),
        ]
    )


def unmarked(source, tag):
    """Return a tag without its marker, or at times an argument's closing tag dropped."""
    return "" if tag.replace(" ", "") == END and source.random() < 0.3 else bare(tag)


def damaged_reply(source, tokenizer, calls, damage, most):
    """Return the calls' markup with up to `most` tags damaged, and none that a value quotes."""
    values = []

    def hidden(value):
        values.append(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
        return "@" if isinstance(value, str) else ["@"]

    text = block(*((name, {k: hidden(v) for k, v in given.items()}) for name, given in calls))
    text = respelled(text, tokenizer)
    tags = list(re.finditer("</?｜DSML｜[^>]*>", text))
    # Neighbours are damaged together, since that is what merges two values into one.
    count = source.randint(min(2, most), min(most, len(tags) - 1))
    first = source.randrange(len(tags) - count + 1)
    for tag in reversed(tags[first : first + count]):
        text = text[: tag.start()] + damage(source, tag[0]) + text[tag.end() :]
    return re.sub(r'\["@"\]|@', lambda _: values.pop(0), text)


@pytest.mark.parametrize(("name", "seed"), [long("real", 0), long("real", 1), ("real_v41", 2)])
@pytest.mark.parametrize(
    ("damage", "most", "recovered_share"), [(damaged, 1, 0.5), (unmarked, 4, 0.02)]
)
def test_damage_never_runs_a_call_that_was_not_meant(
    request, name, seed, damage, most, recovered_share
):
    real = request.getfixturevalue(name)
    source, recovered, trials = random.Random(seed), 0, 1000
    for _ in range(trials):
        calls = [random_call(source, real) for _ in range(source.randint(1, 3))]
        text = damaged_reply(source, real, calls, damage, most)
        reply, end = parse(real, text)
        # A misspelt tool's name reaches the client, which has no such tool to run.
        found = [call for call in runnable(reply) if call[0] in SCHEMAS]
        meant = iter(calls)
        assert all(call in meant for call in found), text
        assert "｜DSML｜" not in reply.content, text
        assert end != "tool_calls" or len(runnable(reply)) == len(reply.tool_calls), text
        recovered += found == calls
    assert recovered > trials * recovered_share


@pytest.mark.parametrize("name", ["real", "real_v41"])
def test_a_cut_off_reply_never_runs_a_call_that_was_not_meant(request, name):
    real = request.getfixturevalue(name)
    for text in QUOTATIONS:
        calls = [("shell", {"command": respelled(text, real), "folder": "api"}), LS]
        tokens = real.encode(respelled(block(*calls), real), markers=True)
        for cut in range(len(tokens)):
            reply, end = parse(real, tokens[:cut], cut_off=True)
            found = runnable(reply)
            assert (found, end) == (calls[: len(found)], "length")
            assert "｜DSML｜" not in reply.content


def test_a_long_argument_streams_as_it_comes(real):
    text = "if a < b:\n    print('<p>é</p>')\n" * 50
    parser = ReplyParser(real, Prompt([], False, tools=True, schemas=SCHEMAS))
    opening = block(("write", {"path": "a", "text": text})).rpartition(END)[0]
    deltas = [delta for token in real.encode(opening, markers=True) for delta in parser.push(token)]
    sent = json.loads(Reply.join(deltas).tool_calls[0].arguments + '"}')
    assert sent["text"] == text.removesuffix("\n")


@pytest.mark.parametrize(
    "reply",
    [
        lambda size: block(("edit", {"changes": list(range(size * 5))})),
        lambda size: block(("shell", {"command": f"a {END} " * size})),
        long(lambda size: block(*[LS] * size).replace(END, "")),
        long(lambda size: f"Say {SHELL}{argument('command')} or " * size),
        lambda size: f"{SHELL} is a tag\n" * size,
        lambda size: f"So {END_CALL}" + f" {END_CALL}" * size + ".",
    ],
)
def test_the_work_is_linear(real, reply):
    def calls_made(size):
        tokens, count = real.encode(reply(size), markers=True), 0

        def profile(*_):
            nonlocal count
            count += 1

        sys.setprofile(profile)
        try:
            parse(real, tokens)
        finally:
            sys.setprofile(None)
        return count

    assert calls_made(400) < 2.6 * calls_made(200)
