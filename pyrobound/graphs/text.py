"""Graphs written in dagitty's syntax."""

from __future__ import annotations

import functools
import itertools
import re
from typing import Any, TypeAlias

import lark

from pyrobound.graphs.marked import ALLOWED, MarkedEdge, MarkedGraph
from pyrobound.graphs.mixed import Edge, Graph, refuse_large

# dagitty's strings: a backslash is itself, except before a quote or a line break. Unlike dagitty's, ours may hold a tab
# or a line break, as a spreadsheet's header may. Strings joined by `+` are one. The escaped quote is in brackets
# since lark would strip a backslash that stood next to it.
STRING = r'"(?:[^"\\]|\\["]|\\(?!"))*"'
JOINED_STRINGS = rf"{STRING}(?:\s*\+\s*{STRING})*"

# dagitty lets a space separate statements. Outside braces that would read `blood pressure -> y` and `a, b -> y` as a
# lone node and one edge, so there a `;` or a new line is required.
GRAMMAR = r"""
start: _BREAK* (_line (_BREAK+ _line)* _BREAK*)?
_line: whole | chain | setting
whole: KIND group
group: "{" (chain | setting | _BREAK | ",")* "}"
chain: term (ARROW term)*
term: (_name | group) attributes?
attributes: _OPEN (attribute | _BREAK | ",")* "]"
attribute: _name (_EQUALS _value)?
setting: _name _EQUALS _value
_name: NAME | QUOTED
_value: VALUE | QUOTED

KIND.3: /(strict\s+)?(dag|digraph|graph|mag|pag|ipg|poipg|pdag|cpdag)([ \t]+[\w.]+|[ \t]*"[^"\n]*")?\s*(?=\{)/i
ARROW.2: /\s*(<->|<-@|@->|@-@|@--|--@|[<-]-o(?=[ \t]+[\w"{])|<-(?!-)|->|--(?!>))\s*/
       | /(?<=[\w"}\]])[ \t]+o-(>|-|o\b)\s*/
NAME: /-?\d[\d.]*(?![\w.-])/ | WORD ("-" WORD)*
WORD: /[^\s{}\[\]();:,="'<>@#\/\\~+*|\ufeff\u2190-\u21ff-]+/
VALUE: "-"? WORD ("-" WORD)*
_OPEN.2: /\s*\[/
_EQUALS.2: /\s*=\s*/
_BREAK: /[;\n]/
%ignore /[^\S\n]+|\ufeff/
%ignore /(#|\/\/)[^\n]*|\/\*[\s\S]*?\*\//
"""

# The grammar, not the type, says which children of a node are tokens and which are trees.
_Node: TypeAlias = Any

# A graph at its limit of edges can be written in this many characters, and nobody nests groups this deep.
MOST_CHARACTERS, MOST_DEPTH = 4_000_000, 32

HIDING = frozenset({"latent", "unobserved", "l", "u"})
# Layout, path coefficients and the roles that the query gives. Anything else may change what the graph means.
WITHOUT_MEANING = frozenset(
    {"exposure", "e", "source", "outcome", "o", "target", "adjusted", "a"}
    | {"pos", "bb", "label", "color", "shape", "rankdir", "beta", "eps"}
)


def parse(text: str) -> Graph | MarkedGraph:
    """Read a graph from text in dagitty's syntax. Inside `mag`, `pag`, `ipg` or `poipg { }` it is a `MarkedGraph`.

    >>> parse("z -> x -> y; x <-> y")
    Graph('x -> y; z -> x; x <-> y')
    >>> parse('dag { u [latent] u -> {x "blood pressure"} }')
    Graph('u [latent]; u -> "blood pressure"; u -> x')
    >>> parse("pag { z o-> x <-o w; x -> y }")
    MarkedGraph('pag { w @-> x; x -> y; z @-> x }')
    """
    if len(text) > MOST_CHARACTERS:
        raise ValueError(
            f"The graph's text is past the limit of {MOST_CHARACTERS:,} characters. Use groups: {{a b}} -> c."
        )
    builder = _Builder(text)
    try:
        tree = _parser().parse(text)
    except lark.UnexpectedInput as error:
        ended = isinstance(error, lark.UnexpectedToken) and error.token.type == "$END"
        place = len(text.rstrip()) if ended else error.pos_in_stream or 0
        raise builder.error(
            place,
            "The graph's text ends too soon" if ended else "The graph's text cannot be read",
            "Write edges as a -> b, a <- b or a <-> b, separated by ; or new lines. Put several names in braces, "
            'as {a b} -> c, close every bracket, and quote a name that has spaces or punctuation: "blood pressure".',
        ) from None
    nodes = builder.everything(tree)
    if not nodes:
        raise ValueError("The graph's text names no variable. Write edges such as 'z -> x -> y; x <-> y'.")
    if builder.kind:
        return MarkedGraph(builder.kind, builder.marked, nodes, assumed=builder.assumed, past=builder.past)
    return Graph(nodes, builder.edges, builder.bidirected, builder.hidden)


def as_graph(graph: Graph | MarkedGraph | str) -> Graph | MarkedGraph:
    """A graph, whether it comes as one or as text."""
    if not isinstance(graph, Graph | MarkedGraph | str):
        raise TypeError(f"A graph is a Graph, a MarkedGraph or text such as 'x -> y', not {type(graph).__name__}.")
    return parse(graph) if isinstance(graph, str) else graph


def as_diagram(graph: Graph | MarkedGraph | str) -> Graph:
    """The same, where only one causal diagram will do."""
    if isinstance(found := as_graph(graph), MarkedGraph):
        raise ValueError(
            f"A {found.kind} is not a single causal diagram, and cannot be read as one: its arrows do not rule out "
            "hidden causes. Write the diagram that you believe, or take one from graphs.diagrams()."
        )
    return found


def unquoted(strings: str) -> str:
    """The name that a quoted string stands for, or several joined by `+`."""
    return "".join(re.sub(r'\\(?:(")|[\r\n]+)', r"\1", part[1:-1]) for part in re.findall(STRING, strings))


@functools.cache
def _parser() -> lark.Lark:
    return lark.Lark(f"{GRAMMAR}QUOTED: /{JOINED_STRINGS}/", parser="lalr")


def _kind(token: str) -> str:
    return next(word for word in re.findall(r"\w+", token) if word.lower() != "strict")


def _sets_the_whole(chain: _Node) -> bool:
    """Whether this is `graph [bb="..."]`. In `graph [latent]` or `graph -> y`, it is a variable's name."""
    subject, *attributes = chain.children[0].children
    lone = len(chain.children) == 1 and subject == "graph" and bool(attributes)
    return lone and all(len(each.children) == 2 and each.children[0] not in HIDING for each in attributes[0].children)


class _Builder:
    """Collects the edges of a parse tree. Each step returns the names that it met, as a group stands for them all."""

    def __init__(self, text: str) -> None:
        self.text, self.depth, self.pairs = text, 0, 0
        self.edges: list[Edge] = []
        self.bidirected: list[Edge] = []
        self.hidden: list[str] = []
        self.kind: Any = ""  # of a marked graph, to which the rest belong
        self.marked: list[MarkedEdge] = []
        self.assumed: list[Edge] = []
        self.past: list[str] = []

    def error(self, place: int, problem: str, fix: str) -> ValueError:
        before = self.text[:place].split("\n")
        lead, rest = before[-1][-60:], self.text[place:].split("\n")[0][:40]
        where = f"line {len(before)}, column {len(before[-1]) + 1}"
        return ValueError(f"{problem} at {where}:\n    {lead}{rest}\n    {' ' * len(lead)}^\n{fix}")

    def everything(self, tree: _Node) -> list[str]:
        first, *rest = tree.children or [tree]
        if first.data == "whole" and not rest and (kind := _kind(first.children[0]).lower()) in ALLOWED:
            self.kind, tree = kind, first.children[1]
        return self.statements(tree)

    def statements(self, tree: _Node) -> list[str]:
        names, self.depth = [], self.depth + 1
        if self.depth > MOST_DEPTH:
            raise ValueError(f"The graph's braces are nested more than {MOST_DEPTH} deep. Write each group out flat.")
        for statement in tree.children:
            if statement.data == "chain":
                names += [] if _sets_the_whole(statement) else self.chain(statement)
            elif statement.data == "whole":
                names += self.whole(*statement.children)
            else:
                self.hides([statement], may_hide=False)
        self.depth -= 1
        return list(dict.fromkeys(names))

    def whole(self, kind: lark.Token, group: _Node) -> list[str]:
        if _kind(kind).lower() not in ("dag", "digraph"):
            raise self.error(
                kind.start_pos or 0,
                f"A {_kind(kind)} is not a single causal diagram, and cannot be read as one,",
                "Its arrows do not rule out hidden causes. Write the diagram that you believe, with -> and <->, or "
                "one mag { } or pag { } with nothing outside the braces.",
            )
        return self.statements(group)

    def chain(self, tree: _Node) -> list[str]:
        terms, arrows = tree.children[::2], tree.children[1::2]
        # Attributes at the end of a chain belong to its edges.
        assumed = bool(arrows) and self.takes(terms[-1], "assumed")
        groups = [self.term(term, may_hide=not arrows or term is not terms[-1]) for term in terms]
        for arrow, (left, right) in zip(arrows, itertools.pairwise(groups), strict=True):
            self.pairs += len(left) * len(right)
            refuse_large(len({*left, *right}), self.pairs)
            match arrow.strip():
                case mark if self.kind:
                    self.marked += itertools.product(left, [mark], right)
                    pairs = itertools.product(right, left) if mark == "<-" else itertools.product(left, right)
                    self.assumed += pairs if assumed else ()
                case "->":
                    self.edges += itertools.product(left, right)
                case "<-":
                    self.edges += itertools.product(right, left)
                case "<->":
                    self.bidirected += itertools.product(left, right)
                case mark:
                    raise self.error(
                        arrow.start_pos + arrow.index(mark),
                        f"The edge {mark} has an undecided end, as in a PAG or a PDAG,",
                        "Put a whole PAG inside pag { }. In a diagram, write -> for a cause and <-> for a hidden one.",
                    )
        return list(itertools.chain(*groups))

    def term(self, tree: _Node, may_hide: bool) -> list[str]:
        subject, *attributes = tree.children
        names = self.statements(subject) if isinstance(subject, lark.Tree) else [self.name(subject)]
        if may_hide and self.takes(tree, "past"):
            self.past += names
        if attributes and self.hides(attributes[0].children, may_hide):
            self.hidden += names
        return names

    def takes(self, term: _Node, key: str) -> bool:
        """Whether a term has this attribute of marked graphs, which is then taken off it."""
        attributes = term.children[1].children if self.kind and len(term.children) > 1 else []
        found = [each for each in attributes if each.children == [key]]
        attributes[:] = [each for each in attributes if each not in found]
        return bool(found)

    def name(self, token: lark.Token) -> str:
        if token.type != "QUOTED":
            return str(token)
        if any("\n" in part and re.search("->|<-", part) for part in map(unquoted, re.findall(STRING, token))):
            raise self.error(token.start_pos or 0, "A quoted name runs on over edges", "Close the quote on its line.")
        return unquoted(token)

    def hides(self, attributes: list[_Node], may_hide: bool) -> bool:
        """Whether these attributes mark a node as hidden. Those that is not supported are refused."""
        keys = [self.name(attribute.children[0]) for attribute in attributes]
        for key, attribute in zip(keys, attributes, strict=True):
            if key in WITHOUT_MEANING and (attribute.data == "attribute" or key in ("bb", "rankdir")):
                continue
            if key in HIDING and may_hide and not self.kind and len(attribute.children) == 1:
                continue
            if key in ("selected", "s"):
                fix = "Remove it, and say which rows were recorded with the Selected assumption."
            elif self.kind:
                fix = f"Remove it. A {self.kind} has no hidden nodes: take them out with graphs.marginalise()."
            else:
                fix = "Remove it. Write a cause as a -> b, and mark a hidden node on its own, as u [latent]."
            raise self.error(attribute.children[0].start_pos, f"The attribute {key!r} is not supported", fix)
        return not HIDING.isdisjoint(keys)
