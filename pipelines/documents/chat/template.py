"""Chat templates in a sandbox, rendered as transformers renders them, and traced.

A template is a loop over messages. Before compiling it, we add a statement to each of its loops
that notes how much has been written when an iteration starts. One rendering then gives the text
and the message that each stretch was written for. The statements write nothing, so they cannot
change the text.
"""

import datetime
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import jinja2
from jinja2 import nodes
from jinja2.runtime import Context
from jinja2.visitor import NodeTransformer

from thdpack.packing.errors import ThdpackError
from thdpack.pipelines.documents.chat.messages import Message
from thdpack.pipelines.documents.chat.sandbox import Sandbox
from thdpack.pipelines.documents.masks import Span

_TRACE = "#trace"  # no template can spell this name


class Stretch(NamedTuple):
    """Text written for one message, perhaps in the midst of writing another, `outer`."""

    start: int
    stop: int
    owner: Message
    outer: Message | None


@dataclass(frozen=True, slots=True)
class Rendering:
    """`tagged` are the spans inside generation tags, if the template has any."""

    text: str
    stretches: list[Stretch]
    tagged: list[Span]


class Template:
    def __init__(self, source: str, special_tokens: dict[str, str], today: datetime.date) -> None:
        self._compiled = _compile(source)
        self.eos = special_tokens.get("eos_token")
        midnight = datetime.datetime(today.year, today.month, today.day)
        self._constants = {
            **self._compiled.globals,
            **special_tokens,
            "strftime_now": lambda format: midnight.strftime(format),
            "tools": None,
            "documents": None,
        }

    def render(
        self, messages: list[Message], variables: dict[str, Any], *, prompt: bool = False
    ) -> Rendering:
        """`prompt` is transformers' add_generation_prompt. Raises what the template raises."""
        trace = _Trace()
        names = {**self._constants, **variables, _TRACE: trace}
        names |= {"messages": messages, "add_generation_prompt": prompt}
        context = self._compiled.new_context(names, shared=True)
        for chunk in self._compiled.root_render_func(context):
            trace.chunks.append(chunk)
        return trace.rendering()


class _Trace:
    """Which message the template is writing for, each time that changes."""

    def __init__(self) -> None:
        self.chunks: list[str] = []
        self.owners: list[Message | None] = [None]  # by depth of loop
        self.changes: list[tuple[int, Message | None, Message | None]] = []
        self.tags: list[int] = []

    def own(self, depth: int, owner: Message | None) -> None:
        self.owners[depth:] = [owner]
        self.changes.append((len(self.chunks), owner, self.owners[depth - 1]))

    def rendering(self) -> Rendering:
        at = [0, *accumulate(map(len, self.chunks))]
        stretches: list[Stretch] = []
        for (first, owner, outer), (last, _, _) in pairwise(self.changes):
            start, stop = at[first], at[last]
            if owner is None or start == stop:
                continue
            if stretches and stretches[-1].stop == start and stretches[-1].owner is owner:
                start, _, _, outer = stretches.pop()
            stretches.append(Stretch(start, stop, owner, outer))
        tags = [at[chunk] for chunk in self.tags]
        return Rendering(
            "".join(self.chunks), stretches, list(zip(tags[::2], tags[1::2], strict=False))
        )


@jinja2.pass_context
def _note(context: Context, value: Any, event: str, depth: int) -> None:
    trace: _Trace = context.parent[_TRACE]
    is_message = type(value) is dict and "role" in value
    if event == "iteration":
        trace.own(depth, value if is_message else trace.owners[depth - 1])
    elif event == "assignment":  # a loop over numbers takes up its message by `set`
        if is_message and trace.owners[depth] is trace.owners[depth - 1]:
            trace.own(depth, value)
    elif event == "done":
        trace.own(depth, trace.owners[depth])
    else:
        trace.tags.append(len(trace.chunks))


def _note_statement(event: str, depth: int, variable: nodes.Node | None = None) -> nodes.Node:
    value = (
        nodes.Name(variable.name, "load") if isinstance(variable, nodes.Name) else nodes.Const(0)
    )
    arguments = [nodes.Const(event), nodes.Const(depth)]
    return nodes.ExprStmt(nodes.Filter(value, _TRACE, arguments, [], None, None))


class _AddNotes(NodeTransformer):
    """Traces the loops that write straight to the output. Macros and blocks write to a buffer."""

    def __init__(self) -> None:
        self._loops: list[nodes.For] = []

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        if isinstance(node, nodes.Macro | nodes.AssignBlock | nodes.CallBlock | nodes.FilterBlock):
            return node
        return super().generic_visit(node)

    def visit_For(self, node: nodes.For) -> list[nodes.Node]:
        if node.recursive or node.else_ or node.find(nodes.Output) is None:
            return [node]
        self._loops.append(node)
        self.generic_visit(node)
        depth = len(self._loops)
        self._loops.pop()
        target = node.target.items[-1] if isinstance(node.target, nodes.Tuple) else node.target
        node.body.insert(0, _note_statement("iteration", depth, target))
        return [node, _note_statement("done", depth - 1)]

    def visit_Assign(self, node: nodes.Assign) -> list[nodes.Node]:
        counter = self._loops[-1].target if self._loops else None
        index = node.node.arg if isinstance(node.node, nodes.Getitem) else None
        if (
            isinstance(counter, nodes.Name)
            and isinstance(index, nodes.Name)
            and index.name == counter.name
        ):
            return [node, _note_statement("assignment", len(self._loops), node.target)]
        return [node]

    def visit_Scope(self, node: nodes.Scope) -> list[nodes.Node]:
        if node.find(nodes.ScopedEvalContextModifier):  # autoescape, the only other scope
            return [self.generic_visit(node)]
        return [_note_statement("tag", 0), self.generic_visit(node), _note_statement("tag", 0)]


@lru_cache(maxsize=8)
def _compile(source: str) -> jinja2.Template:
    sandbox = Sandbox()
    sandbox.filters[_TRACE] = _note
    try:
        tree = _AddNotes().visit(sandbox.parse(source))
        return sandbox.from_string(tree.set_environment(sandbox).set_lineno(1))
    except jinja2.TemplateSyntaxError as error:
        raise ThdpackError(
            f"The chat template is not valid Jinja at line {error.lineno}: {error.message} "
            "Correct it, and give it with --chat-template FILE."
        ) from error
