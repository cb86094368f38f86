"""Everything that is worth trying at a failing site, the most faithful first."""

from collections.abc import Iterator

from nanhunt.graph.expr import Call, walk
from nanhunt.rules.catalogue import EXACT, GUARDS
from nanhunt.rules.logspace import log_space, subtract_maximum
from nanhunt.rules.masking import removable_singularity, two_sided_where
from nanhunt.rules.moves import MOVES
from nanhunt.rules.patterns import exact_matches, guard_matches
from nanhunt.rules.rule import Candidate, Scene


def exact_candidates(scene: Scene) -> Iterator[Candidate]:
    if scene.site.id not in scene.graph.by_id:  # the loss option, whose formula is not the model's to change
        return
    matches = exact_matches(scene, EXACT)
    yield from (each for each in matches if not each.rule.extends)
    if _is_about_exponentials(scene):
        yield from log_space(scene)
    yield from subtract_maximum(scene)
    yield from removable_singularity(scene)
    yield from (each for each in matches if each.rule.extends and each.rule.name != "root-at-zero")
    yield from two_sided_where(scene)
    yield from (each for each in matches if each.rule.name == "root-at-zero")


def roundabout_candidates(scene: Scene) -> Iterator[Candidate]:
    """Exact too, but a long formula for an op that only happens to have an exp or a sigmoid further up."""
    if scene.site.id in scene.graph.by_id and not _is_about_exponentials(scene):
        yield from log_space(scene)


def _is_about_exponentials(scene: Scene) -> bool:
    meaning = scene.site.meaning
    used = {part.op for part in walk(meaning) if isinstance(part, Call)} if meaning else set()
    return bool(used & {"exp", "expm1", "log", "log1p", "cosh", "prod", "det"})


def guard_candidates(scene: Scene) -> Iterator[Candidate]:
    yield from guard_matches(scene, GUARDS)
    for move in MOVES:
        yield from move(scene)
