"""Walking PyTorch's own graphs, and naming their values so that a copy of a graph can be matched.

Each of PyTorch's iterators ends by throwing a C++ exception, which costs more than visiting a node. These count.
"""

from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

# The stubs of torch._C cover too little of these.
Node: TypeAlias = Any
Value: TypeAlias = Any
Block: TypeAlias = Any
_WITHOUT_BLOCKS = ("aten::", "prim::Constant", "prim::GetAttr", "prim::List", "prim::Tuple", "prim::Call")


def inputs(node: Node) -> list[Value]:
    return list(map(node.inputsAt, range(node.inputsSize())))


def outputs(node: Node) -> list[Value]:
    return list(map(node.outputsAt, range(node.outputsSize())))


def blocks(node: Node) -> list[Block]:
    return [] if node.kind().startswith(_WITHOUT_BLOCKS) else list(node.blocks())


def nodes_of(block: Block) -> Iterator[Node]:
    """In the order of execution, each block ending with its return node."""
    for node in block.nodes():
        yield node
        for inner in blocks(node):
            yield from nodes_of(inner)
    yield block.returnNode()


def named_values(graph: Any, nodes: Sequence[Node]) -> Iterator[tuple[str, Value]]:
    """`nodes` are all of the graph's, from `nodes_of`."""
    yield from ((f"%in{offset}", value) for offset, value in enumerate(graph.inputs()))
    for index, node in enumerate(nodes):
        for offset, value in enumerate(outputs(node)):
            yield f"%{index}.{offset}", value
        for number, block in enumerate(blocks(node)):
            yield from ((f"%{index}.in{number}.{offset}", value) for offset, value in enumerate(block.inputs()))
