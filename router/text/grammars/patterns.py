"""Translating a schema's patterns, which are JavaScript's, into the dialect of llguidance."""

import re

_ESCAPE = (
    r"\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|\\[pPux]\{[^{}]*\}|\\u\w{4}|\\x\w\w|\\c[A-Za-z]|\\."
)
_PIECE = re.compile(rf"{_ESCAPE}|\[(?:\\.|[^\]\\])*+\]|\{{\d+(?:,\d*)?\}}|.", re.DOTALL)
_MEMBER = re.compile(rf"{_ESCAPE}|.", re.DOTALL)
_SETS = re.compile(r"\\[dDsSwWpP]")
_SPELLINGS = {"[^]": r"(?s:.)", "[]": r"[^\s\S]", "{": r"\{", "}": r"\}"}
_DOT = r"[^\n\r\u2028\u2029]"

# Zod's emails and durations begin with negative look-ahead. These narrower beginnings have none.
_ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)"
_ZOD_EMAIL_WITHOUT_LOOK_AHEAD = r"^([A-Za-z0-9_'+\-]+\.)*[A-Za-z0-9_'+\-]*"
_ZOD_DURATION = (
    r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$"
)
_ZOD_DURATION_WITHOUT_LOOK_AHEAD = [
    r"^P(\d+W|(\d+Y)?(\d+M)?(\d+D)?(T(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$",
    r"[^PT]$",
]


def translate(pattern: str) -> list[str]:
    """Return patterns that a string must all match. A look-ahead at the start becomes one."""
    if pattern == _ZOD_DURATION:
        return _ZOD_DURATION_WITHOUT_LOOK_AHEAD
    if pattern.startswith(_ZOD_EMAIL):
        pattern = _ZOD_EMAIL_WITHOUT_LOOK_AHEAD + pattern.removeprefix(_ZOD_EMAIL)
    spellings = _SPELLINGS if "(?s" in pattern else _SPELLINGS | {".": _DOT}
    pieces = [spellings.get(piece) or _piece(piece) for piece in _PIECE.findall(pattern)]
    first, *others = _outermost(pieces) or [""]
    if first != "^" or "|" in others:
        return ["".join(pieces)]
    ahead = []
    while others and others[0].startswith("(?="):
        inner = others.pop(0)[3:-1]
        ahead.append(f"^(?:{inner})" if "|" in inner else f"^{inner}")
    return ["^" + "".join(others), *ahead]


def _outermost(pieces: list[str]) -> list[str]:
    """Join the pieces of each group into one."""
    groups: list[list[str]] = []
    depth = 0
    for piece in pieces:
        if depth <= 0:
            groups.append([])
        groups[-1].append(piece)
        depth += (piece == "(") - (piece == ")")
    return ["".join(group) for group in groups]


def _piece(piece: str) -> str:
    if piece.startswith("\\"):
        return _escape(piece)
    return _character_class(piece[1:-1]) if piece.startswith("[") and piece != "[" else piece


def _character_class(body: str) -> str:
    """Escape what llguidance would take for a nested class, an operation on sets or a range."""
    members, written = _MEMBER.findall(body.removeprefix("^"))[::-1], []
    while members:
        low = members.pop()
        written.append(_member(low))
        if len(members) > 1 and members[-1] == "-":
            _, high = members.pop(), members.pop()
            written += [r"\-" if _SETS.match(low) or _SETS.match(high) else "-", _member(high)]
    return f"[{'^' * body.startswith('^')}{''.join(written)}]"


def _member(member: str) -> str:
    if member == r"\b":
        return r"\x08"
    if member in ("[", "&", "~", "-", "^"):
        return "\\" + member
    return _escape(member) if member.startswith("\\") else member


def _escape(escape: str) -> str:
    if re.fullmatch(r"(\\u[dD][0-9a-fA-F]{3}){2}", escape):
        return bytes.fromhex(escape.replace("\\u", "")).decode("utf-16-be")
    if re.fullmatch(r"\\c.", escape):
        return rf"\x{ord(escape[2]) % 32:02x}"
    if escape == r"\0":
        return r"\x00"
    return escape[1:] if escape[1:] in ("<", ">") or not escape.isascii() else escape
