import random

import pytest
import torch

from eagle3_mla.errors import UserError
from eagle3_mla.serving_eval.speculation.tree import Candidates, accept, build_tree, rerank
from eagle3_mla.serving_eval.speculation.tree_shape import TreeShape
from eagle3_mla.serving_eval.tree import to_sglang


def test_the_worked_example_gives_sglangs_tensors():
    scores = torch.tensor([[0.6, 0.3, 0.42, 0.12, 0.18, 0.09, 0.336, 0.042, 0.072, 0.036]]).log()
    candidates = Candidates(torch.arange(10)[None], scores, torch.tensor([[-1, 0, 1, 2, 4]]))
    assert rerank(candidates, 5).tolist() == [[0, 1, 2, 4, 6]]
    tree = to_sglang(build_tree(torch.tensor([99]), candidates, TreeShape(3, 2, 6)), torch.tensor([7]))
    assert tree.positions.tolist() == [[7, 8, 8, 9, 9, 10]]
    assert tree.retrieve_index.tolist() == [[0, 1, 2, 3, 4, 5]]
    assert tree.retrieve_next_token.tolist() == [[1, 3, 4, 5, -1, -1]]
    assert tree.retrieve_next_sibling.tolist() == [[-1, 2, -1, -1, -1, -1]]
    rows = ["100000", "110000", "101000", "110100", "101010", "110101"]
    assert "".join(map(str, tree.mask.int().tolist())) == "".join("1" * 7 + row for row in rows)


def random_candidates(draw, depth, k):
    """Each candidate as (path of tokens, score), in flat order, and the parent list. Scores often tie."""
    nodes, parent_list, frontier = [], [-1], [((), 0.0)]
    for step in range(depth):
        first = len(nodes)
        for path, score in frontier:
            nodes += [
                ((*path, token), score - draw.choice([0, 0, 1, 2])) for token in draw.sample(range(k + 1), k)
            ]
        best = sorted(range(first, len(nodes)), key=lambda index: -nodes[index][1])[:k]
        frontier = [nodes[index] for index in best]
        parent_list += best if step < depth - 1 else []
    return nodes, parent_list


def walk(paths, choices, path=()):
    following = (*path, choices[paths.index(path)])
    return [paths.index(path), *(walk(paths, choices, following) if following in paths else [])]


@pytest.mark.parametrize("seed", range(40))
def test_random_trees_equal_a_recursive_reference(seed):
    draw = random.Random(seed)
    depth, k, rows = draw.randint(1, 5), draw.randint(1, 4), 3
    shape = TreeShape(depth, k, draw.randint(depth + 1, 1 + k + (depth - 1) * k * k))
    drafts = [random_candidates(draw, depth, k) for _ in range(rows)]
    candidates = Candidates(
        torch.tensor([[path[-1] for path, _ in nodes] for nodes, _ in drafts]),
        torch.tensor([[score for _, score in nodes] for nodes, _ in drafts]),
        torch.tensor([parents for _, parents in drafts]),
    )
    choices = [[draw.randint(0, k) for _ in range(shape.tokens)] for _ in range(rows)]
    tree = build_tree(torch.zeros(rows).long(), candidates, shape)
    path, count = accept(tree, torch.tensor(choices), depth)
    sglang = to_sglang(tree, torch.arange(rows))

    for row, (nodes, _) in enumerate(drafts):
        kept = sorted(sorted(range(len(nodes)), key=lambda index: -nodes[index][1])[: shape.tokens - 1])
        paths = [(), *(nodes[index][0] for index in kept)]
        assert tree.tokens[row, 1:].tolist() == [p[-1] for p in paths[1:]]
        assert tree.ancestors[row].tolist() == [[p[: len(q)] == q for q in paths] for p in paths]
        assert path[row, : count[row]].tolist() == walk(paths, choices[row])
        assert sglang.positions[row].tolist() == [row + len(p) for p in paths]
        assert sglang.retrieve_index[row, 0] == row * shape.tokens
        children = {p: [i for i, q in enumerate(paths) if q and q[:-1] == p] for p in paths}
        siblings = [[i for i in children[p[:-1]] if i > node] if p else [] for node, p in enumerate(paths)]
        assert sglang.retrieve_next_token[row].tolist() == [[*children[p], -1][0] for p in paths]
        assert sglang.retrieve_next_sibling[row].tolist() == [[*later, -1][0] for later in siblings]


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((0, 1, 1), "at least 1"),
        ((3, 0, 4), "at least 1"),
        ((3, 1, 8), "exactly 4"),
        ((3, 2, 12), "from 4 to 11"),
        ((3, 2, 3), "from 4 to 11"),
    ],
)
def test_an_impossible_shape_is_refused(shape, message):
    with pytest.raises(UserError, match=message):
        TreeShape(*shape)


def test_the_cache_has_room_for_the_nodes_verified_and_for_those_expanded_while_drafting():
    assert (TreeShape(3, 2, 10).lookahead, TreeShape(4, 4, 5).lookahead) == (10, 12)
