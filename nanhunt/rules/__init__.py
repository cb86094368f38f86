"""The catalogue of substitutes as data, and what finds and prints them."""


def explain(code: str) -> str:
    """What a cause code or a rule's name means, as Markdown."""
    from nanhunt.rules import manual  # it loads the whole catalogue

    return manual.explain(code)


def codes() -> list[str]:
    from nanhunt.rules import manual

    return manual.codes()
