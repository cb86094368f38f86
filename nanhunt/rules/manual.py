"""The text of `nanhunt explain` and of the reference pages, made from the catalogue.

`python -m nanhunt.rules.manual docs` writes the pages.
"""

import sys
from difflib import get_close_matches
from pathlib import Path

from nanhunt.errors import BadInput
from nanhunt.rules.catalogue import RULES
from nanhunt.rules.causes import CAUSES, NOTICES
from nanhunt.rules.printing import code

_GENERATED = "<!-- Made from nanhunt/rules by `make docs`. -->"
_KINDS = """\
| Kind | What it promises |
|---|---|
| exact | The same function, wherever the original is defined |
| precision | The same formula in a wider type |
| guard | A different function, on the values that failed; sound samples keep their outputs and gradients |
| data | The batch or the stored weights change, and the graph does not |
| config | Only options change |

The matcher sees through operand order, casts, in-place forms and the spellings of an op (`x * x`, `x ** 2`,
`square`), so each form below stands for many. `floor`, `tiny`, `margin` and `cap` depend on the type. A rule that
shows no form needs no pattern."""


def codes() -> list[str]:
    return list(dict.fromkeys([*CAUSES, *NOTICES, *RULES]))


def explain(name: str) -> str:
    """Markdown. One name may be both a cause and the rule that mends it."""
    parts = [
        describe(name) for table, describe in ((CAUSES, _cause), (NOTICES, _notice), (RULES, _rule)) if name in table
    ]
    if not parts:
        close = get_close_matches(name, codes(), n=3)
        hint = f"The closest are {', '.join(close)}." if close else "`nanhunt explain` alone lists them all."
        raise BadInput(f"There is no cause or rule {name!r:.60}.", hint)
    return "\n\n".join(parts)


def pages() -> dict[str, str]:
    causes = [
        "# Causes",
        "The `cause` of a culprit. `nanhunt explain CODE` prints the same text.",
        *map(_cause, CAUSES),
    ]
    causes += ["# Risks and harmless values", *map(_notice, NOTICES)]
    rules = ["# Rules", "The `rule` of a fix. `nanhunt explain NAME` prints the same text.", _KINDS, *map(_rule, RULES)]
    return {
        name: "\n\n".join([_GENERATED, *parts]) + "\n"
        for name, parts in {"causes.md": causes, "rules.md": rules}.items()
    }


def _cause(name: str) -> str:
    cause = CAUSES[name]
    rules = ", ".join(f"`{rule}`" for rule in cause.rules.split())
    return "\n\n".join(filter(None, [f"## {name}", cause.meaning, cause.advice, rules and f"Usual fixes: {rules}."]))


def _notice(name: str) -> str:
    return f"## {name}\n\n{NOTICES[name]}"


def _rule(name: str) -> str:
    rule = RULES[name]
    forms = "\n\n".join(dict.fromkeys(f"{code(before)}  # becomes\n{code(after)}" for before, after in rule.forms))
    return "\n\n".join(
        filter(
            None, [f"## {name}", f"**{rule.title}** ({rule.kind}). {rule.why}", forms and f"```python\n{forms}\n```"]
        )
    )


if __name__ == "__main__":
    for file, text in pages().items():
        Path(sys.argv[1], file).write_text(text, encoding="utf-8")
