"""Makes a chat template's search loops exit early, without changing what it renders.

Some templates, such as Gemma 4's, go through the whole chat for each message, with a flag in place of a `break`:

    {% for j in range(loop.index0 - 1, -1, -1) %}{% if not search.found %} ... {% endif %}{% endfor %}

That takes time that grows with the square of the turns.
"""

import re
from functools import lru_cache

from jinja2 import Environment, TemplateSyntaxError, nodes

_GUARDED_LOOP = re.compile(r"({%-?\s*for\s[^%]*%})(?=\s*{%-?\s*if\s+(?:not\s+)?(\w+\.\w+)\s*-?%})")
_GENERATION_TAG = re.compile(r"({%-?\s*)(end)?generation(\s*-?%})")


@lru_cache(maxsize=8)
def with_early_exits(source: str) -> str:
    """Returns the template with a `break` in each loop whose body does nothing once a flag is set, and so stays set."""
    if not _GUARDED_LOOP.search(source):
        return source
    environment = Environment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    try:
        tree = environment.parse(_GENERATION_TAG.sub(r"\1\2with\3", source))  # plain Jinja lacks transformers' tag
    except TemplateSyntaxError:
        return source
    flags: dict[int, list[str | None]] = {}  # by line, of each loop that starts there
    for loop in tree.find_all(nodes.For):
        flags.setdefault(loop.lineno, []).append(_ending_flag(loop))

    def rewritten(match: re.Match[str]) -> str:
        if flags.get(source.count("\n", 0, match.start()) + 1) != [match[2]]:
            return match[0]
        return f"{match[1]}{{%- if {match[2]} -%}}{{%- break -%}}{{%- endif -%}}"

    return _GUARDED_LOOP.sub(rewritten, source)


def _ending_flag(loop: nodes.For) -> str | None:
    """Returns the flag of a loop whose body is one `if not flag`, or one `if flag` with an empty first branch."""
    guard = loop.body[0] if len(loop.body) == 1 and not loop.else_ and not loop.test else None
    if not isinstance(guard, nodes.If):
        return None
    flag: nodes.Node
    if isinstance(guard.test, nodes.Not):
        flag, when_set = guard.test.node, [*guard.elif_, *guard.else_]
    else:
        flag, when_set = guard.test, guard.body
    if when_set or not (isinstance(flag, nodes.Getattr) and isinstance(flag.node, nodes.Name)):
        return None
    loop_variables = {"loop", *(name.name for name in loop.find_all(nodes.Name) if name.ctx == "store")}
    return None if flag.node.name in loop_variables else f"{flag.node.name}.{flag.attr}"
