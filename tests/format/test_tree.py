"""The walks that pass over parts of a tree find what the plain walk finds."""

import fnmatch

from hypothesis import given, settings
from hypothesis import strategies as st

from p2psync._format import tree

KEYS = st.sampled_from(["", "a", "ab", "a.b", "b", "[a]", 0])
TREES = st.recursive(
    st.sampled_from([None, 1, 0.5, "text", b"object"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
)
PATTERNS = st.lists(st.sampled_from(["a", "b", "0", ".", "*", "?", "[a]"]), min_size=1, max_size=4).map("".join)
QUICK = settings(derandomize=True, deadline=None, max_examples=300)


def objects_among_leaves(state):
    return [(path, leaf) for path, leaf in tree.leaves(state) if type(leaf) is bytes]


@QUICK
@given(TREES)
def test_objects_are_found_and_replaced_wherever_they_are(state):
    assert list(tree.objects(state)) == objects_among_leaves(state)
    expected = tree.map_leaves(state, lambda path, leaf: path if type(leaf) is bytes else leaf)
    assert tree.map_objects(state, lambda path, _: path) == expected
    assert tree.map_objects(state, lambda _, leaf: leaf) is state


@QUICK
@given(TREES, st.lists(PATTERNS, min_size=1, max_size=2))
def test_pruning_keeps_what_lies_at_or_under_a_match(state, patterns):
    def is_wanted(path):
        names = [tree.dotted(path[:length]) for length in range(len(path) + 1)]
        return any(name == pattern or fnmatch.fnmatchcase(name, pattern) for name in names for pattern in patterns)

    expected = [(path, leaf) for path, leaf in objects_among_leaves(state) if is_wanted(path)]
    assert objects_among_leaves(tree.prune(state, patterns)) == expected
