"""What a command line would run and write, for permission rules.

Parts are the commands as written, those that `find` runs, and the files that are redirected to. Aliases
are the same commands with quotes, paths and wrappers taken off. The grammar is not bash itself, so wherever
the two may differ, or only running the line would tell, the line is unclear.
"""

import posixpath
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from treadle.core.ports.tool import Subjects
from treadle.core.rules import matches
from treadle.tools.builtin.shell.programs import FIND_ACTIONS, ROUTINE
from treadle.tools.builtin.shell.wrappers import (
    UNKNOWN,
    Unwrapped,
    Word,
    find_actions,
    program,
    setting,
    unwrapped,
)

_BASH = Language(tree_sitter_bash.language())
_MAX_BYTES = 50_000
# The grammar takes quadratic time over some errors. At the end of a pipeline it cannot be stopped.
_MAX_SECONDS = 1.0  # of this thread's CPU time in the grammar. 50 KB of ordinary commands take 0.05
_MAX_PIPES = 4000
_MAX_DEPTH = 4
_HARMLESS_FILES = {"/dev/null", "/dev/stdout", "/dev/stderr"}

_BLANK = re.compile(rb"(?:[ \t\n]|(?<=[ \t])\\\n)*+")
_BLANK_IN_A_LINE = re.compile(rb"(?:[ \t]|(?<=[ \t])\\\n)*+")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f]")
_ESCAPE = re.compile(r"\\([^\n])")
_EXPANDS = re.compile(r"`|\$[({\[]|\\\n")
_CLAUDE_SUFFIX = re.compile(r" ?: ?\*$")
_FIND_ACTION = re.compile(rf""" (?:{"|".join(FIND_ACTIONS)}) (.+?)(?= (?:\\;|';'|";"|\+)|$)""")
_RUNS_IN_A_SUBSCRIPT = re.compile(r"\w\[[^\[\]]*(\$\(|`)")
_SIMPLE_EXPANSION = re.compile(r"\$\{#?(\w+|[@*?])((:?[-+?]|##?|%%?)[\w./*:@ -]*)?\}")


@dataclass
class _Analysis:
    parts: list[str] = field(default_factory=list)
    aliases: list[str] = field(default_factory=list)
    actions: list[str] = field(default_factory=list)  # the parts that `find` runs
    written: set[str] = field(default_factory=set)  # the names of files
    run: set[str] = field(default_factory=set)
    unclear: bool = False
    is_whole: bool = True  # no limit kept a part of the line from being read
    budget: int = 5 * _MAX_BYTES  # bounds the work, since nested commands repeat each other's text
    seconds: float = 0.0  # that the grammar has taken


def subjects_of(command: str) -> Subjects:
    found = _Analysis()
    _read(command, None, found, 0)
    parts = dict.fromkeys(found.parts or [command.strip()])
    aliases = dict.fromkeys(alias for alias in [*found.aliases, command.strip()] if alias not in parts)
    unclear = found.unclear or not found.is_whole or bool(found.written & found.run)
    synonyms = partial(_synonyms, found.actions)
    return Subjects(tuple(parts), tuple(aliases), unclear, _readings, synonyms, _similar)


def parts_of(command: str) -> tuple[list[str], bool]:
    """Its parts, and whether all of it was read."""
    found = _Analysis()
    _read(command, None, found, 0)
    return [*dict.fromkeys(found.parts or [command.strip()])], found.is_whole


def _similar(command: str) -> str | None:
    return f"{found[0]} *" if (found := ROUTINE.match(command)) else None


def _readings(pattern: str) -> list[str]:
    """`git push` covers the command with any arguments, however they are quoted."""
    plain = _CLAUDE_SUFFIX.sub("", pattern)
    unquoted = re.sub(r"""(['"])(\w[^'"]*)\1""", r"\2", plain)
    return [f"{plain} *", f"{unquoted} *"]


def _synonyms(actions: list[str], pattern: str) -> list[str]:
    """Claude's `git push:*` is `git push *`. A pattern that spells out what `find` runs covers that too."""
    plain = _CLAUDE_SUFFIX.sub(" *", pattern)
    spelt = _FIND_ACTION.findall(plain)
    return [plain, *(action for action in actions if any(matches(each, action) for each in spelt))]


def _read(script: str, stdin: Word | None, found: _Analysis, depth: int) -> None:
    # The grammar loses the dash of `python - <<EOF`. To bash, an escaped one is the same.
    source = re.sub(r"(?<= )-(?= +<<)", r"\\-", script).encode("utf-8", "replace")
    if depth > _MAX_DEPTH or found.budget < 0 or (root := _parse(source, found)) is None:
        found.is_whole = False
        return
    edges = source[: root.start_byte], source[root.end_byte :]
    found.unclear |= root.has_error or bool(_CONTROL.search(script)) or not all(map(_BLANK.fullmatch, edges))
    for node, parent, given in _walk(root, stdin):
        found.unclear = found.unclear or _is_unclear(node, source)
        parts = list(_parts(node, parent))
        (found.aliases if depth else found.parts).extend(parts)
        found.actions += parts[1:]
        found.written.update(posixpath.basename(part[2:]) for part in parts if part.startswith("> "))
        found.budget -= 5 + sum(map(len, parts))
        if found.budget < 0:
            found.is_whole = False
            return
        inner = Unwrapped()
        if node.type == "command":
            words = [_word(word) for word in _words(node, parent)]
            inner = unwrapped(words, given)
            if words and program(words[0]) == "tee":
                found.written.update(posixpath.basename(word.text) for word in words[1:])
        elif node.type == "variable_assignment" and (value := node.child_by_field_name("value")):
            setting(_text(node.child_by_field_name("name")), _word(value), inner)
        found.aliases += inner.commands
        found.run.update(map(posixpath.basename, inner.files))
        found.unclear |= inner.unclear
        found.budget -= sum(map(len, inner.commands)) // 8
        for nested in dict.fromkeys(inner.scripts):
            _read(nested, given, found, depth + 1)


def _parse(source: bytes, found: _Analysis) -> Node | None:
    if len(source) > _MAX_BYTES or source.count(b"|") > _MAX_PIPES:
        return None
    parser, began = Parser(_BASH), time.thread_time()
    deadline = began + _MAX_SECONDS - found.seconds
    try:  # only a parse that reads through a function can be stopped, but its nodes are slow to give text
        parser.parse(lambda at, _: source[at:], progress_callback=lambda *_: time.thread_time() > deadline)
    except ValueError:
        return None
    finally:
        found.seconds += time.thread_time() - began
    return parser.parse(source).root_node


def _walk(root: Node, stdin: Word | None) -> Iterator[tuple[Node, Node, Word | None]]:
    """Each node, with its parent and its input."""
    pending = [(root, root, stdin)]
    while pending:
        node, parent, given = pending.pop()
        given = _input(node) or given
        yield node, parent, given
        quoted, below = node.type == "heredoc_redirect" and _is_quoted(node), []
        for child in node.children:
            given = UNKNOWN if child.type in ("|", "|&", ">(") else given
            if not (quoted and child.type == "heredoc_body"):
                below.append((child, node, given))
        pending += reversed(below)


def _input(node: Node) -> Word | None:
    """What `node` gives the commands in it to read, if it changes that."""
    if node.type == "function_definition":
        return UNKNOWN
    inputs = []
    for redirect in node.children:
        if redirect.type == "heredoc_redirect":
            body = next((child for child in redirect.children if child.type == "heredoc_body"), None)
            inputs.append(Word(_text(body), _is_quoted(redirect)))
        elif redirect.type == "herestring_redirect":
            inputs.append(_word(redirect.children[-1]))
        elif redirect.type == "file_redirect" and re.match(r"\d*<(?! */dev/null$)", _text(redirect)):
            inputs.append(UNKNOWN)
    return UNKNOWN if len(inputs) > 1 else next(iter(inputs), None)


def _parts(node: Node, parent: Node) -> Iterator[str]:
    """The node's own part, if it is one, and then those that it runs as `find`."""
    match node.type:
        case "command":
            settings = [child for child in node.children if child.type == "variable_assignment"]
            words = _words(node, parent)
            yield " ".join(map(_text, [*settings, *words])).replace(" \\-", " -")
            if words and program(_word(words[0])) == "find":
                for action in find_actions([_word(word) for word in words]):
                    yield " ".join(map(_text, words[action]))
        case "declaration_command" | "unset_command" | "test_command":
            yield _text(node)
        case "variable_assignment" if parent.type not in ("command", "declaration_command"):
            yield _text(node)  # it may be PATH
        case "for_statement" if not (name := _text(node.child_by_field_name("variable"))).islower():
            yield f"{name}="
        case "file_redirect" if target := node.child_by_field_name("destination"):
            operator = next(child.type for child in node.children if not child.is_named)
            word = _word(target)
            path = posixpath.normpath(word.text)
            if word.text in _HARMLESS_FILES or (operator[-1] == "&" and re.fullmatch(r"\d*-?", word.text)):
                return
            if ">" in operator:
                yield f"> {path}"
            elif not word.fixed or path.startswith("/dev/"):  # bash opens sockets for /dev/tcp
                yield f"< {path}"


def _words(command: Node, parent: Node) -> list[Node]:
    """The grammar takes words that follow a redirection for more of its targets."""
    words = command.children_by_field_name("name") + command.children_by_field_name("argument")
    if parent.type == "redirected_statement":
        for redirect in parent.children_by_field_name("redirect"):
            words += _misparsed_words(redirect)
    return words


def _misparsed_words(redirect: Node) -> list[Node]:
    closes = any(child.type in (">&-", "<&-") for child in redirect.children)
    targets = redirect.children_by_field_name("destination")
    return (targets if closes else targets[1:]) + redirect.children_by_field_name("argument")


def _word(node: Node) -> Word:
    text = _text(node)
    match node.type:
        case "word" | "number":
            return Word(
                _ESCAPE.sub(r"\1", text),
                not re.search(r"[*?\[$]|\{(?!\})", _ESCAPE.sub("", text)) or text == "[",
            )
        case "raw_string":
            return Word(text[1:-1], True)
        case "string":
            fixed = all(child.type == "string_content" for child in node.named_children)
            return Word(re.sub(r'\\([$`"\\])', r"\1", text[1:-1]), fixed)
        case "command_name" | "concatenation" if text != "{}":
            words = [_word(child) for child in node.children]
            braces_expand = bool(re.search(r"\{(?!\})|,|\.\.", text))  # `{}` alone stays as it is
            fixed = all(word.fixed or (word.text == "{" and not braces_expand) for word in words)
            return Word("".join(word.text for word in words), fixed)
    return Word(text, text == "{}")


def _is_unclear(node: Node, source: bytes) -> bool:
    """Whether bash may read `node` otherwise, or run something in it that the tree does not show."""
    # `printf -v`, `test -v`, `read` and `let` all run the command in a name such as 'a[$(rm x)]'.
    quoted = node.type in ("raw_string", "string", "concatenation")
    if quoted and _RUNS_IN_A_SUBSCRIPT.search(_word(node).text):
        return True
    match node.type:
        case "redirected_statement" if re.match(r"exec\s+\d*<", _text(node)):  # input for all that follows
            return True
        case "comment":
            return source[node.start_byte - 1 : node.start_byte] not in b" \t\n;"
        case "raw_string" | "heredoc_start" | "heredoc_end":
            return False
        case "ansi_c_string":
            return "\\\\'" in _text(node)
        case "expansion":  # subscripts, offsets and indirection all evaluate a variable's text
            return not _SIMPLE_EXPANSION.fullmatch(_text(node))
        case "arithmetic_expansion":
            return bool(re.search(r"[^\d\s()+*/%-]", _text(node)[1:]))
        case "c_style_for_statement" | "((" | "``" | "$`" | "subscript":
            return True
        case "command_substitution" if _text(node).lstrip()[0] == "`":
            return bool(re.search(r"[`\\#\n]", _text(node).strip()[1:-1]))
        case "string" | "heredoc_body":
            return any(
                _EXPANDS.search(_ESCAPE.sub("", gap.decode(errors="replace"))) for gap in _gaps(node, source)
            )
        case "string_content" | "heredoc_content":
            return bool(_EXPANDS.search(_ESCAPE.sub("", _text(node))))
        case "heredoc_redirect":
            return bool(_misparsed_words(node)) or not _ends_as_in_bash(node, source)
        case "file_redirect" if target := node.child_by_field_name("destination"):
            if _misparsed_words(node) or not (
                _word(target).fixed or _text(node).lstrip("0123456789")[0] == "<"
            ):
                return True
    if not node.children:
        return node.is_named and bool(
            re.search(r"""[\s`'";&|<>()\\]|\$[{\[]""", _ESCAPE.sub("", _text(node)))
        )
    gaps = _gaps(node, source)
    if node.type in ("concatenation", "simple_expansion", "variable_assignment"):
        return any(gaps)
    one_line = node.type.endswith(("command", "redirect", "redirected_statement", "variable_assignments"))
    return not all(map((_BLANK_IN_A_LINE if one_line else _BLANK).fullmatch, gaps))


def _gaps(node: Node, source: bytes) -> list[bytes]:
    """The text of `node` that none of its children holds."""
    edges = [node.start_byte, *(edge for child in node.children for edge in child.byte_range), node.end_byte]
    return [source[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)]


def _is_quoted(heredoc: Node) -> bool:
    return any(
        child.type == "heredoc_start" and re.search(r"""['"\\]""", _text(child)) for child in heredoc.children
    )


def _ends_as_in_bash(heredoc: Node, source: bytes) -> bool:
    """The body starts on the next line, and ends at the first line that is exactly the delimiter."""
    children = {child.type: child for child in heredoc.children}
    start, body, end = (children.get(f"heredoc_{name}") for name in ("start", "body", "end"))
    if not (start and body and end and (name := re.fullmatch(r"""(['"]?)([\w.-]+)\1""", _text(start)))):
        return False
    first = source.find(b"\n", start.end_byte) + 1
    indent = rb"\t*" if "<<-" in children else b""
    last = re.compile(b"^" + indent + re.escape(name[2].encode()) + b"$", re.MULTILINE).search(source, first)
    before_body = max(
        child.end_byte for child in heredoc.children if child.end_byte <= body.start_byte and child != body
    )
    return bool(
        last
        and last.end() == end.end_byte
        and before_body < first
        and not source[first : body.start_byte].strip()
    )


def _text(node: Node | None) -> str:
    return node.text.decode(errors="replace") if node and node.text else ""
